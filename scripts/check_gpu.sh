#!/bin/sh
# Builds against the torch that `python` has, with no network, and runs the parity cases and the
# benchmarks on a device, by default CUDA. A check that fails doesn't stop the rest.
set -u
device=${1:-cuda}
cd "$(dirname "$0")/.." || exit
python -m pip install --quiet --no-index --no-build-isolation --no-deps --editable . || exit
status=0
parity() {
  (cd tests/cases && python -c "
import parity, sys, torch
torch.set_default_device('$device')
sys.exit(parity.main())" "$@") || status=1
}
parity backend edges models
parity compile programs edges real_work
python benchmarks/run.py --device "$device" -s eager anf || status=1
python benchmarks/run.py --device "$device" -s inductor anf -w pointwise gpt || status=1
exit $status
