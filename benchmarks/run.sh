#!/usr/bin/env bash
# Reproduces every host figure in the docs and in benchmarks/README.md. Run it on a quiet machine,
# in an environment with commlib's dev extra. The runs between two network namespaces need root and
# MPICH. Arguments go to `commlib bench`, as in --seconds 5.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ -z ${VIRTUAL_ENV:-} && -d .venv ]]; then
    PATH=$PWD/.venv/bin:$PATH
fi
export OMP_NUM_THREADS=1
mpirun=${COMMLIB_MPIRUN:-mpirun}
results=benchmarks/results

for backend in mpi torch; do
    bench=(python -m commlib bench --backend "$backend" "$@")
    "${bench[@]}" --shared-memory --json "$results/$backend-shared.json" >/dev/null
    "${bench[@]}" --no-shared-memory --json "$results/$backend.json" >/dev/null
done
python -m commlib bench "$results"/{mpi,torch}{-shared,}.json --markdown --plot docs/performance.png
for ranks in 4 8; do
    "$mpirun" -n $ranks python -m commlib bench --backend mpi --markdown "$@" \
        --only 'all_reduce-*iB,broadcast' --json "$results/mpi-$ranks-ranks.json"
done
python benchmarks/waiting.py
python benchmarks/growth.py
python benchmarks/scaling.py
"$mpirun" -n 2 python benchmarks/pipeline.py
"$mpirun" -n 2 python benchmarks/costs.py
for scale in 1 10; do
    "$mpirun" -n 4 python benchmarks/reshard.py --scale $scale
done
python benchmarks/reshard.py --planner
torchrun --standalone --nproc-per-node 2 benchmarks/torch_backend.py
"$mpirun" -n 2 python benchmarks/torch_backend.py
python benchmarks/elastic.py
python benchmarks/weights.py
python benchmarks/weights_bytes.py --plot docs/weights.png
python benchmarks/weights_growth.py
for backend in mpi torch; do
    python benchmarks/hosts.py --backend "$backend" "$@" \
        --only '1KiB,64KiB,1MiB,16MiB,tree,all_reduce-*iB' --json "$results/$backend-tcp.json"
done
