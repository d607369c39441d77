"""Data-parallel training in plain NumPy, which ends at the same weights as one process.

commlib run -n 4 examples/data_parallel.py
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import commlib

Weights = dict[str, NDArray[np.float64]]

SAMPLES, STEPS, RATE = 101, 200, 0.1
INPUTS = np.random.default_rng(0).uniform(-2, 2, (SAMPLES, 2))
TARGETS = np.sin(INPUTS[:, :1]) * INPUTS[:, 1:]


def first_weights(seed: int) -> Weights:
    rng = np.random.default_rng(seed)
    return {"w1": rng.normal(size=(2, 16)), "b1": np.zeros(16), "w2": rng.normal(size=(16, 1)) / 4}


def gradients(weights: Weights, rows: NDArray[np.intp]) -> tuple[Weights, float]:
    """These rows' share of the mean squared error, so that uneven shards add up exactly."""
    hidden = np.tanh(INPUTS[rows] @ weights["w1"] + weights["b1"])
    error = hidden @ weights["w2"] - TARGETS[rows]
    slope = 2 * error / SAMPLES
    back = slope @ weights["w2"].T * (1 - hidden**2)
    grads = {"w1": INPUTS[rows].T @ back, "b1": back.sum(0), "w2": hidden.T @ slope}
    return grads, float((error**2).sum() / SAMPLES)


def train(
    weights: Weights,
    rows: NDArray[np.intp],
    combine: Callable[[tuple[Weights, float]], tuple[Weights, float]],
) -> float:
    for _ in range(STEPS):
        grads, loss = combine(gradients(weights, rows))
        for name, grad in grads.items():
            weights[name] -= RATE * grad
    return loss


def main() -> None:
    with commlib.init() as comm:
        weights = first_weights(seed=comm.rank)
        comm.broadcast(out=weights)  # everyone starts from rank 0's
        rows = np.array_split(np.arange(SAMPLES), comm.world_size)[comm.rank]
        loss = train(weights, rows, comm.all_reduce)

        alone = first_weights(seed=0)
        train(alone, np.arange(SAMPLES), lambda result: result)
        for name in weights:
            np.testing.assert_allclose(weights[name], alone[name], atol=1e-10)
        if comm.rank == 0:
            print(f"loss {loss:.4f} on {comm.world_size} ranks; the weights equal one process's")


if __name__ == "__main__":
    main()
