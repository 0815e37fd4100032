#!/usr/bin/env bash
# Makes FOLDER/bin/python: Debian's Python for aarch64 under qemu, with the packages that the tests need.
# Usage: arm_python.sh PYTHON FOLDER, where PYTHON has pip. Nothing outside FOLDER is changed.
set -euo pipefail

for program in apt-get qemu-aarch64 aarch64-linux-gnu-gcc; do
  if ! command -v $program >/dev/null; then
    echo "$program is missing. These tests need Debian, with qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross." >&2
    exit 1
  fi
done

folder=$(realpath -m "$2")
mkdir -p "$folder"/{apt/lists/partial,apt/archives/partial,root,bin}
touch "$folder/apt/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$folder/apt"
  -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/apt/archives/*.deb; do dpkg --extract "$package" "$folder/root"; done
rm -r "$folder/apt"
[ -e "$folder/root/lib" ] || ln -s usr/lib "$folder/root/lib"

# The script passes for the interpreter, so the processes that tests start are emulated too.
# On qemu's default CPU, NumPy's own products use SME, and sometimes give NaN for finite matrices.
cat >"$folder/bin/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/root/usr" QEMU_CPU="\${QEMU_CPU:-neoverse-n1}"
exec qemu-aarch64 -L "$folder/root" -0 "\$0" "$folder/root/usr/bin/python3" "\$@"
END
chmod +x "$folder/bin/python"

version=$("$folder/bin/python" -c 'import sys; print(*sys.version_info[:2], sep=".")')
packages=$folder/root/usr/lib/python3/dist-packages
install=("$1" -m pip install --quiet --no-warn-conflicts --upgrade --target "$packages")
"${install[@]}" --python-version "$version" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
  --only-binary :all: ".[test]"
rm -r "$packages"/anydiff* # the checkout is what is tested
"${install[@]}" ziglang    # for this machine, since it builds for any other
