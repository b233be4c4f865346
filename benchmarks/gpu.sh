#!/usr/bin/env bash
# Run the tests and the speed benchmark on the default device, which is the GPU if there is one.
#
#   benchmarks/gpu.sh DATA [pytest arguments]
#
# DATA contains test/set12 and peers. PYTHON selects the interpreter, and SIZES the image sizes in pixels.
set -euo pipefail
data="$(realpath "${1:?usage: benchmarks/gpu.sh DATA [pytest arguments]}")"
python="${PYTHON:-python}"
read -ra sizes <<<"${SIZES:-256 1096}"
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

"$python" -c 'import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU: using the CPU")'
# The benchmark runs first, so that a failing test does not prevent it.
"$python" benchmarks/speed.py "$data/test/set12/08.png" --ffdnet "$data/peers" --sizes "${sizes[@]}" --batches 1 \
  --only ': (auto|fast|best|.*FFDNet|DPIR.*)$'
OMP_NUM_THREADS=1 "$python" -m pytest --numprocesses=auto --maxprocesses=12 --dist=worksteal "${@:2}"
