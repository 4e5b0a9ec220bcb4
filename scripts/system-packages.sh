#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that the build and the checks need, if any is missing.
set -euo pipefail

packages=(
  clang clang-format clang-tidy cmake g++ git libclang-rt-dev libfmt-dev libgtest-dev libhwy-dev
  libxxhash-dev libzstd-dev ninja-build nlohmann-json3-dev python3-dev python3-venv
)

if ! command -v apt-get >/dev/null; then
  echo "No apt-get here: continuing with what is installed. The Debian names are: ${packages[*]}"
  exit 0
fi

missing=()
for package in "${packages[@]}"; do
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

echo "Installing ${missing[*]}"
sudo=()
((EUID == 0)) || sudo=(sudo)
"${sudo[@]}" apt-get update -qq
"${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
