#!/usr/bin/env bash
# Puts MinIO, which `make test-minio` starts on loopback, at .cache/minio/bin/minio.
set -euo pipefail
cd "$(dirname "$0")/.."

prefix=$PWD/.cache/minio
[[ ! -x $prefix/bin/minio ]] || exit 0

if found=$(command -v minio); then
  mkdir -p "$prefix/bin"
  ln -sf "$found" "$prefix/bin/minio"
elif conda=$(command -v micromamba || command -v mamba || command -v conda); then
  echo "Installing MinIO into $prefix"
  "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
    minio-server=2025.01.20.14.49.07
else
  echo "make test-minio needs MinIO. Put minio, or micromamba to install it, on the PATH." >&2
  exit 1
fi
