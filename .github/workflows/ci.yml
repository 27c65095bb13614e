# GitHub is reachable from these runners, so every job uses the static V8 library that the v8 crate downloads.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        command:
          - .ci/run
          - scripts/test --postgres 14 --test it
          - scripts/check-install crate && scripts/check-install git
          - cargo build --locked && sudo scripts/check-install deb "$(scripts/package-deb target/debug/pgjobd)"
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - name: Run setup and verify that the Node.js V8 fallback is unused
        run: scripts/setup && test ! -e .cargo/config.toml
      - run: ${{ matrix.command }}

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - run: printf '%s_PASSWORD=%s\n' POSTGRES "$(openssl rand -hex 16)" DAEMON "$(openssl rand -hex 16)" >.env
      - run: docker compose up --build --detach
      - run: curl --fail --retry 30 --retry-delay 2 --retry-all-errors http://127.0.0.1:8093/healthcheck
      - name: Run the example script job
        run: docker compose exec -T pgjobd pgjobd submit long-transactions --wait
      - if: failure()
        run: docker compose logs
