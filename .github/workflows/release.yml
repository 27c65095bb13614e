# A tag such as v0.1.0 creates a draft release with a Debian package and a binary for each architecture.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  build:
    strategy:
      matrix:
        # Build on the oldest runners, because a binary requires at least the glibc version of its build machine.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Run setup and verify that the Node.js V8 fallback is unused
        run: scripts/setup && test ! -e .cargo/config.toml
      - run: sudo scripts/check-install deb "$(scripts/package-deb)"
      - name: Check the tag against the version
        run: test "$(target/release/pgjobd --version)" = "pgjobd ${GITHUB_REF_NAME#v}"
      - run: |
          mkdir dist
          cp target/debian/*.deb dist
          strip target/release/pgjobd
          tar -czf "dist/pgjobd-$GITHUB_REF_NAME-linux-$(uname -m).tar.gz" LICENSE -C target/release pgjobd
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist

  publish:
    needs: [ci, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum -- * >SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes -- *
        env:
          GH_TOKEN: ${{ github.token }}
