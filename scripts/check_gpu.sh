#!/bin/sh
# Builds against the torch that `python` has, with no network. Then it runs the parity cases on CUDA
# tensors, and times the large workloads against their peers. A check that fails or runs out of time
# doesn't stop the rest, and the whole stops within ten minutes.
#
#     scripts/check_gpu.sh [FOLDER]    # The logs and the timings go there, or to build/gpu.
set -u
cd "$(dirname "$0")/.." || exit
mkdir -p "${1:-build/gpu}" && logs=$(cd "${1:-build/gpu}" && pwd) || exit
export PYTHONUNBUFFERED=1
start=$(date +%s)
status=0

# The seconds from now until so many after the start.
left_until() {
  left=$((start + $1 - $(date +%s)))
  echo $((left > 1 ? left : 1))
}

python -c "import torch; print(torch.__version__, torch.cuda.get_device_name())" || exit
timeout 300 python -m pip install --quiet --no-index --no-build-isolation --no-deps --editable . ||
  exit
echo "Built after $(($(date +%s) - start)) s"

# ATen takes over from kernels that can't be made, and every later check would then pass without them.
timeout 60 python -W "error:torch_anf runs CUDA" - <<'END' || exit
import sys
sys.path.append("benchmarks")
import systems, torch, torch_anf, workloads

with torch.device("cuda"):
    args = workloads.WORKLOADS["pendulum"].make_args()
compiled = torch_anf.compile(workloads.pendulum, strict=True)
want = systems.eager(workloads.pendulum, args)()
torch.testing.assert_close(systems.eager(compiled, args)(), want, rtol=1e-3, atol=1e-4)
assert torch_anf.explain(compiled, *args).stages["bytecode"].count("runs as machine code") == 2
print("Generated kernels run")
END

# Each set has a process, since a device-side assert ruins its own. They all run at once.
parity_limit=$(left_until 330)
jobs=
parity() {
  log="$logs/parity.txt"
  (cd tests/cases && OMP_NUM_THREADS=1 timeout -k 2 "$parity_limit" python -c "
import parity, sys, torch
torch.set_default_device('cuda')
sys.exit(parity.main())" "$@" 2>&1 || echo "FAIL: exit status $?") | sed "s/^/$1 $2: /" >> "$log" &
  jobs="$jobs $!"
}
: > "$logs/parity.txt"
for cases in edges models; do parity backend $cases; done
for cases in programs edges models real_work; do parity strict $cases; done
# Eager's own answer to the one that is left out is wrong.
parity strict transforms -k '^(?!gradient_of_each_sample$)'
parity compile reported
for library in torchdiffeq deepxde torch_geometric:schnet e3nn mace 'torch:func|step_|maml|hmc'; do
  if python -c "import importlib.util as u, sys; sys.exit(not u.find_spec('${library%:*}'))"; then
    parity strict libraries -k "${library#*:}"
  else
    echo "Skipped the cases of ${library%:*}, which is not installed"
  fi
done
# shellcheck disable=SC2086
wait $jobs
grep -E 'FAIL|passed' "$logs/parity.txt"
! grep -q FAIL "$logs/parity.txt" || status=1

# To leave time for the rounds, the runner drops any system that is still compiling at its limit.
rm -f "$logs/timings.json"
timeout -k 2 "$(left_until 585)" python benchmarks/run.py --device cuda --module large_workloads \
  -s eager cuda_graph jax inductor_flat_graph anf anf_graph --rounds 5 \
  --limit "$(left_until 450)" --json "$logs/timings.json" || status=1
python - "$logs/timings.json" <<'END' || status=1
import json, sys

results = json.load(open(sys.argv[1]))
del results["sinkhorn"]["anf_graph"]  # It branches on data, so nothing can capture it.
ours = [(name, x) for name, rows in results.items() for x in rows if x.startswith("anf")]
failed = [f"{name} under {x}" for name, x in ours if "failed" in results[name][x]]
sys.exit(f"FAIL: {', '.join(failed)}" if failed else 0)
END
echo "Finished after $(($(date +%s) - start)) s, with status $status"
exit $status
