#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that the build needs, or with "checkers" those of lint and the
# sanitizers, if any is missing.
set -euo pipefail

if [[ ${1:-} == checkers ]]; then
  packages=(clang clang-format clang-tidy-22 libclang-rt-dev)
else
  packages=(
    ccache cmake g++ git iproute2 libfmt-dev libgtest-dev libhwy-dev libxxhash-dev libzstd-dev
    ninja-build nlohmann-json3-dev python3-dev python3-venv
  )
fi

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
# From version 21 on clang-tidy skips system headers, which makes it several times faster. An older one will do.
apt-cache show clang-tidy-22 &>/dev/null || missing=("${missing[@]/clang-tidy-22/clang-tidy}")
"${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
