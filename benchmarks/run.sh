#!/usr/bin/env bash
# Reproduces every host figure in docs/performance.md and benchmarks/README.md. Run it on a quiet
# machine, in an environment with commlib's mpi, torch and plot extras.
# Arguments go to `commlib bench`, as in --seconds 5.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -z ${VIRTUAL_ENV:-} && -d .venv ]]; then
    PATH=$PWD/.venv/bin:$PATH
fi

for backend in mpi torch; do
    bench=(python -m commlib bench --backend "$backend" "$@")
    "${bench[@]}" --shared-memory --json "benchmarks/results/$backend-shared.json" >/dev/null
    "${bench[@]}" --no-shared-memory --json "benchmarks/results/$backend.json" >/dev/null
done
python -m commlib bench benchmarks/results/{mpi,torch}{-shared,}.json --markdown \
    --plot docs/performance.png
python benchmarks/waiting.py
python benchmarks/growth.py
python benchmarks/scaling.py
OMP_NUM_THREADS=1 "${COMMLIB_MPIRUN:-mpirun}" -n 2 python benchmarks/pipeline.py
OMP_NUM_THREADS=1 "${COMMLIB_MPIRUN:-mpirun}" -n 2 python benchmarks/costs.py
for scale in 1 10; do
    OMP_NUM_THREADS=1 "${COMMLIB_MPIRUN:-mpirun}" -n 4 python benchmarks/reshard.py --scale $scale
done
python benchmarks/reshard.py --planner
OMP_NUM_THREADS=1 python benchmarks/elastic.py
