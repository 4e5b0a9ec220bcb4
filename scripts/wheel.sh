#!/usr/bin/env bash
# wheel.sh SOURCE FOLDER [pip's options]: builds a manylinux wheel, with the libraries that it links inside.
# It runs on any system whose glibc is at least as new as this one's.
set -euo pipefail
bin=$(cd "$(dirname "$0")/.." && pwd)/.venv/bin
plain=$(mktemp -d)
trap 'rm -rf "$plain"' EXIT

"$bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$plain" "${@:3}" "$1"
PATH=$bin:$PATH "$bin/auditwheel" repair --wheel-dir "$2" "$plain"/tidemill-*.whl
