#!/usr/bin/env bash
# `make offline-deps`: copies the C++ libraries from this machine's Debian packages into offline-deps/, for a
# GPU host without a network. They need glibc 2.34 or newer there.
set -euo pipefail
cd "$(dirname "$0")/.."

rm -rf offline-deps
mkdir offline-deps
for package in libfmt-dev libhwy-dev libhwy1 libxxhash-dev libzstd-dev libzstd1 nlohmann-json3-dev; do
  dpkg -L "$package" | grep -E '^/usr/(include|lib)/' | grep -v '\.a$' | while read -r file; do
    # Links become copies, since not every way of carrying a folder keeps them.
    if [[ -f $file ]]; then install -D "$file" "offline-deps/${file#/usr/}"; fi
  done
done
du -sh offline-deps
