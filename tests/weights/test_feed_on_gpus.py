"""GPU arrays cross to the host and back, also on the stand-in for CuPy."""

import numpy as np
import pytest
from feeds import two_jobs

from commlib import MismatchError, Part, weights


@pytest.mark.gpu
@pytest.mark.ranks(2, backends=["nccl"])
def test_from_a_gpu_to_a_gpu(comm):
    import cupy

    whole = np.random.default_rng(0).integers(0, 99, (300, 200)).astype(np.float32)
    with cupy.cuda.Device(0), two_jobs(comm, 1, dtype="float16") as (own, publisher, address):
        if publisher is not None:
            for version in range(2):
                tree = {"w": cupy.asarray(whole + version), "n": cupy.asarray(np.arange(3))}
                publisher.publish(tree)
                publisher.wait()
            assert publisher.recv(timeout=20)[1].tolist() == [0, 1, 2]
            return
        columns = Part(cupy.zeros((300, 100), np.float32), whole.shape, np.s_[:, ::2])
        out = {"w": columns, "n": cupy.zeros(3, np.int64)}
        with weights.Subscriber(own, address, out=out, cast=True) as subscriber:
            for version in range(2):
                subscriber.update(at_least=version)
                assert np.array_equal(columns.array.get(), whole[:, ::2] + version)
                subscriber.verify()
            subscriber.send(out["n"])
            out["n"][...] = cupy.zeros(3, np.int64)
            with pytest.raises(MismatchError, match='"n"'):
                subscriber.verify()
