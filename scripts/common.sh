# Shared by the scripts beside this file. They run from the repository's root.

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs those of the named Debian packages that are missing.
need_packages() {
    local missing=()
    if ! command -v apt-get >/dev/null; then
        echo "There is no apt-get here. Install your system's equivalents of: $*" >&2
        return
    fi
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            missing+=("$package")
    done
    if [ ${#missing[@]} -gt 0 ]; then
        as_root apt-get update -qq
        as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
    fi
}

# Makes a virtual environment at $2 with the interpreter $1, unless it is there.
need_environment() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "pysb-kernel needs Python 3.11 or later. Name one with PYTHON=/path/to/python." >&2
        exit 2
    }
    "$1" -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
    [ -x "$2/bin/pip" ] || "$1" -m venv "$2"
}

# Puts a Node.js that can build the extension on PATH; Debian 12's own is too old.
need_node() {
    local recent='const [a, b] = process.versions.node.split(".").map(Number);
        process.exit((a == 20 && b >= 19) || (a == 22 && b >= 13) || a > 22 ? 0 : 1)'
    if ! command -v npm >/dev/null || ! node -e "$recent" 2>/dev/null; then
        command -v npm >/dev/null || need_packages npm
        npm install --silent --no-audit --no-fund --prefix build/node node@22
        export PATH="$PWD/build/node/node_modules/.bin:$PATH"
    fi
}

# Puts SeaweedFS, the S3 server of the tests, into the environment $1. Debian has none.
need_seaweedfs() {
    [ -x "$1/bin/weed" ] || command -v weed >/dev/null && return
    command -v micromamba >/dev/null || {
        echo "The tests need SeaweedFS. Put its weed on PATH, or micromamba to install it." >&2
        exit 2
    }
    micromamba create --yes --quiet --prefix "$1/seaweedfs" --override-channels \
        --channel conda-forge 'seaweedfs>=4.18,<5' >/dev/null
    ln -sf ../seaweedfs/bin/weed "$1/bin/weed"
}

# Where the tests' environment lives. Under root, an ordinary user must be able to run it too.
test_environment() {
    if [ "$(id -u)" -eq 0 ]; then echo /var/cache/pysb-kernel-tests; else echo "$PWD/build/tests"; fi
}
