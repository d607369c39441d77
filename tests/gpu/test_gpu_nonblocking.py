"""Only the reductions take GPU arrays in their non-blocking forms."""

import numpy as np
import pytest
from devices import DIRECT, cp, own_gpu

import commlib

pytestmark = pytest.mark.gpu


@pytest.mark.ranks(2, backends=DIRECT)
def test_gpu_arrays_on_one_rank_are_refused_on_both(comm):
    with own_gpu(comm):
        host, is_first = np.ones(2), comm.rank == 0
        x, part = (cp.asarray(host), cp.asarray(host[:1])) if is_first else (host, np.ones(1))
        starts = [
            lambda: comm.ibroadcast(out=x),
            lambda: comm.ibroadcast(root=1, out=x),
            lambda: comm.iall_gather(x),
            lambda: comm.igather(x, root=1),
            lambda: comm.iscatter(None if is_first else [host, host], root=1, out=x),
            lambda: comm.iall_to_all([host, host], out=[x, x.copy()]),
            lambda: comm.ireduce_scatter(x),
            lambda: comm.ireduce_scatter(host, out=part),
        ]
        for start in starts:
            request = start()
            kind = commlib.UsageError if is_first else commlib.MismatchError
            with pytest.raises(kind, match=r"takes only host arrays\. Call \w+ for GPU arrays"):
                request.wait()
        assert comm.iall_gather(comm.rank).wait() == [0, 1]
