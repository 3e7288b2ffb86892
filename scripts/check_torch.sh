#!/bin/sh
# Runs `make test`, and compares every operator's samples with eager, on conda-forge's CPU build of
# another torch. It needs micromamba.
#
#   scripts/check_torch.sh TORCH_VERSION [PYTHON_VERSION [MAKE_TARGET...]]
#
# It works on a copy of the working tree, in build/ or in $CHECK_FOLDER, whose .venv is the conda
# environment. A second run copies the tree again and builds only what has changed.
set -eu
if [ $# -eq 0 ]; then
  echo "usage: $0 TORCH_VERSION [PYTHON_VERSION [MAKE_TARGET...]], such as $0 2.14 3.13" >&2
  exit 2
fi
torch=$1 python=${2:-3.13}
shift $(($# < 2 ? $# : 2))
[ $# -gt 0 ] || set -- test test-operators

root=$(cd "$(dirname "$0")/.." && pwd)
copy=${CHECK_FOLDER:-$root/build}/torch-$torch-python-$python
mkdir -p "$copy"
cd "$copy"

# Git's index is the list of what was copied, so a file that is gone from the tree goes here too.
git init --quiet
git -C "$root" ls-files --cached --others --exclude-standard | while read -r file; do
  [ -e "$root/$file" ] || continue
  cmp -s "$root/$file" "$file" || { mkdir -p "$(dirname "$file")" && cp "$root/$file" "$file"; }
done
git ls-files | while read -r file; do [ -e "$root/$file" ] || rm -f "$file"; done
git add --all

if [ ! -d .venv ]; then
  micromamba create --yes --prefix "$PWD/.venv" --override-channels --channel conda-forge \
    "pytorch-cpu=$torch" "python=$python" pip
fi
# With this stamp in place, make leaves the environment's torch alone.
if [ ! -e .venv/ready ] || [ requirements-dev.txt -nt .venv/ready ]; then
  sed -e '/^torch==/d' -e '/^# Lint/,$d' requirements-dev.txt > .venv/requirements.txt
  .venv/bin/python -m pip install --quiet --no-compile -r .venv/requirements.txt
  touch .venv/ready
fi

unset PYTHONPATH
exec make --keep-going "$@"
