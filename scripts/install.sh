# shellcheck shell=bash
# Installation and logging functions that the other scripts source. All output goes to standard error.

cache_directory=${XDG_CACHE_HOME:-$HOME/.cache}/pgjobd

log_message() { printf 'setup: %s\n' "$*" >&2; }

exit_with_error() {
  log_message "$*"
  exit 1
}

# install_apt_packages PACKAGE...
install_apt_packages() {
  command -v apt-get >/dev/null || exit_with_error "install $* with your package manager, then rerun this script"
  local sudo=()
  if [ "$(id -u)" != 0 ]; then
    command -v sudo >/dev/null || exit_with_error "ask an administrator to run: apt-get install $*"
    sudo=(sudo)
  fi
  log_message "installing $*"
  "${sudo[@]}" apt-get update -qq >&2
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@" >&2
}

# ensure_program PROGRAM PACKAGE
# Installs PACKAGE if PROGRAM is missing.
ensure_program() {
  PATH=$PATH:/usr/sbin command -v "$1" >/dev/null || install_apt_packages "$2"
}

# Ensures that PATH has Node.js 24 or later, and installs it if necessary.
ensure_node() {
  node -e 'process.exit(parseInt(process.versions.node) >= 24 ? 0 : 1)' 2>/dev/null && return 0
  local version
  version=$(sed -n 's/^node_version=//p' "$(dirname "${BASH_SOURCE[0]}")/setup")
  install_conda_packages "$cache_directory/node-$version" bin/node "nodejs=$version"
  PATH=$cache_directory/node-$version/bin:$PATH
}

# install_npm_packages DIRECTORY
# Installs the packages in DIRECTORY/package-lock.json, unless they are up to date.
install_npm_packages() {
  [ "$1/node_modules/.package-lock.json" -nt "$1/package-lock.json" ] && return 0
  ensure_node
  npm ci --prefix "$1" --ignore-scripts --no-audit --no-fund >&2
}

# install_conda_packages PREFIX MARKER_FILE SPEC...
# Does nothing if PREFIX/MARKER_FILE exists.
install_conda_packages() {
  local prefix=$1 marker_file=$2
  shift 2
  [ -e "$prefix/$marker_file" ] && return 0
  command -v micromamba >/dev/null ||
    exit_with_error "micromamba is required to install $* from conda-forge: see https://mamba.readthedocs.io"
  log_message "installing $*"
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2
}
