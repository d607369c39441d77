"""reshard on plain arrays and Parts: what it moves, what it refuses, and its traps."""

import dataclasses
import gc
import tracemalloc
import weakref
from collections import namedtuple

import jobs
import ml_dtypes
import numpy as np
import pytest
import torch

import commlib
from commlib import Part
from commlib.testing import run_ranks
from commlib.testing.conformance.samples import MIB
from commlib.testing.conformance.test_reshard import check_random_cuts

HOSTS = ["local", "mpi", "torch"]
W = np.arange(48, dtype=np.float32).reshape(8, 6)


@pytest.mark.parametrize("size", range(1, 7))
def test_many_random_cuts(size):
    run_ranks(lambda comm: check_random_cuts(comm, range(100 * size, 100 * size + 40)), size)


@pytest.mark.gpu
@pytest.mark.ranks(2, 3, backends=["nccl", "mpi"])
def test_random_cuts_of_gpu_arrays(comm):
    import cupy

    def place(array):
        on_gpu = array.dtype.kind in "biufc" and array.dtype.itemsize > 1 and array.size % 5
        return cupy.asarray(array) if on_gpu else array

    check_random_cuts(comm, range(10), place, cupy.asnumpy)
    out = comm.reshard(cupy.asarray(W), out=cupy.zeros(W.shape, np.float16), cast=True)
    assert (out.get() == W).all()


@pytest.mark.gpu
@pytest.mark.ranks(2, backends=["nccl", "mpi"])
def test_gpu_replicas_casts_and_numbers(comm):
    import cupy

    own = {"w": cupy.asarray(W, np.float16), "step": 3, "count": cupy.asarray(np.array(4))}
    wide = Part(cupy.zeros((3, 6), np.float32), W.shape, [5, 0, 1])
    out = {"w": wide, "step": cupy.zeros((), np.int32), "count": 0}
    comm.reshard(own, out=out, cast=True)
    assert (wide.array.get() == W[[5, 0, 1]]).all() and (out["step"].get(), out["count"]) == (3, 4)
    own["w"] = cupy.asarray(W + comm.rank, np.float16)
    with pytest.raises(commlib.MismatchError, match="ranks 0 and 1 both have"):
        comm.reshard(own, out=out, cast=True)


@pytest.mark.gpu
@pytest.mark.ranks(2, backends=["nccl", "mpi"])
def test_one_element_that_differs_between_gpu_and_host_replicas(comm):
    import cupy

    whole = np.random.default_rng(0).random(20_001).astype(np.float16)
    for place in (cupy.asarray, cupy.asarray if comm.rank else np.array):
        out = np.zeros_like(whole[1:])
        assert (comm.reshard(place(whole)[1:], out=out) == whole[1:]).all()
        for index in (12_345, -1):
            drifted = whole.copy()
            drifted[index] += comm.rank
            with pytest.raises(commlib.MismatchError, match="ranks 0 and 1 both have"):
                comm.reshard(place(drifted)[1:], out=out)


@pytest.mark.gpu
@pytest.mark.ranks(2, backends=["nccl", "mpi"])
def test_a_target_on_another_gpu_is_filled_or_refused_before_any_weight_moves(comm):
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(int(comm.device == "cuda:0")):
        out = {"host": np.zeros_like(W), "other": cupy.zeros(W.shape, W.dtype)}

    def trade(source):
        comm.reshard(**({"out": out} if comm.rank else {"obj": {"host": W, "other": source}}))

    if comm.backend == "nccl":
        with pytest.raises(commlib.MismatchError, match=r'\["other"\] on another GPU'):
            trade(cupy.asarray(W))
        assert not out["host"].any()
    trade(W if comm.backend == "nccl" else cupy.asarray(W))
    assert comm.rank == 0 or (out["other"].get() == W).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtypes", [("f4", "f2"), ("f2", "f4")], ids=["by sender", "by receiver"])
@pytest.mark.ranks(2, backends=["nccl"])
def test_the_casts_that_wait_on_a_busy_gpu_are_bounded(comm, dtypes):
    import cupy

    standin = pytest.importorskip("cupy.standin")
    tree = [cupy.zeros(2 * MIB, dtypes[comm.rank]) for _ in range(10)]
    sides = {"out" if comm.rank else "obj": tree}
    comm.reshard(**sides, cast=True)
    cupy.cuda.get_current_stream().synchronize()
    comm.barrier()
    before = standin.allocated_bytes()
    if comm.rank:
        standin.busy(0.5)
    comm.reshard(**sides, cast=True)
    assert standin.allocated_bytes() - before <= 24 * MIB
    cupy.cuda.get_current_stream().synchronize()


@pytest.mark.ranks(4, backends=HOSTS)
def test_on_a_sub_group_and_between_jobs(comm):
    job = comm.split(comm.rank < 2, -comm.rank)
    check_random_cuts(job, range(2))
    listener = job.listen("127.0.0.1:0") if comm.rank < 2 else None
    address = comm.broadcast(None if comm.rank else listener.address)
    check_random_cuts(listener.accept() if listener else job.connect(address), range(2))


@pytest.mark.ranks(3, backends=HOSTS)
def test_replicas_share_the_sending_and_only_wanted_bytes_move(comm):
    big = np.arange(8 * MIB, dtype=np.float32).reshape(-1, 1024)
    out = Part(np.zeros((len(big), 512), np.float32), big.shape, np.s_[:, 100:612])
    arguments = {"out": {"w": out}} if comm.rank == 2 else {"obj": {"w": big, "unwanted": big}}
    comm.reshard(**arguments, strict=False)
    before = comm.stats()
    comm.reshard(**arguments, strict=False)
    sent = comm.stats().bytes_sent - before.bytes_sent
    received = comm.stats().bytes_received - before.bytes_received
    assert (sent // 1000, received // 1000) == [(8388, 0), (8388, 0), (0, 16777)][comm.rank]
    assert comm.rank < 2 or (out.array == big[:, 100:612]).all()


@pytest.mark.ranks(2, backends=["mpi"])
def test_staging_is_bounded_however_late_a_rank_is(comm):
    whole = np.empty((4096, 8192), np.float32)
    dense = whole.ravel()[4096:].reshape(4096, 8191)
    for own, wanted in [
        (whole[:, 1:], whole[:, 1:]),
        (whole, Part(dense, whole.shape, np.s_[:, 1:])),
        (whole, Part(whole, whole.shape, np.s_[::-1])),
        (whole, whole.view(np.float16).reshape(2, *whole.shape)[0]),
        (whole, whole),
    ]:
        array = getattr(wanted, "array", wanted) if comm.rank else own
        array[:] = 1 - comm.rank
        tracemalloc.start()
        try:
            comm.reshard(**({"out": wanted} if comm.rank else {"obj": own}), cast=True)
            assert tracemalloc.get_traced_memory()[1] < 40 * MIB
        finally:
            tracemalloc.stop()
        assert (array == 1).all()


@pytest.mark.ranks(2, backends=["mpi", "torch"])
def test_nothing_keeps_the_arrays_after_the_call(comm):
    own, out = {"w": np.ones(MIB), "step": 1}, {"w": np.zeros(MIB), "step": 0}
    arrays = [weakref.ref(tree["w"]) for tree in (own, out)]
    gc.disable()
    try:
        comm.reshard(own, out=out)
        del own, out
        comm.barrier()
        assert [array() for array in arrays] == [None, None]
    finally:
        gc.enable()


@pytest.mark.ranks(2, backends=HOSTS)
def test_scalars_classes_frameworks_and_casts(comm):
    @dataclasses.dataclass
    class State:
        w: object
        step: int
        rest: tuple

    third = (W / 3).astype(ml_dtypes.bfloat16).astype(np.float32)
    pair = namedtuple("pair", "note ids")
    for step in (5, 6):
        own = {"w": W / 3, "step": step + comm.rank, "rest": pair("text", torch.arange(3))}
        weight = torch.nn.Parameter(torch.zeros(6, 8, dtype=torch.bfloat16))
        saved = (weight * weight).sum()
        out = State(weight.T, 0, pair("", np.zeros(3, int)))
        assert comm.reshard(own, out=out, cast=True, strict=False) is out
        assert (out.step, out.rest.note, list(out.rest.ids)) == (step, "text", [0, 1, 2])
        assert (weight.T.detach().float().numpy() == third).all()
        with pytest.raises(RuntimeError, match="inplace"):
            saved.backward()
    assert comm.reshard(own, strict=False) is None and comm.reshard() is None


@pytest.mark.ranks(2, backends=HOSTS)
def test_fused_weights_repeated_heads_and_padding(comm):
    q, k, vocabulary = W, -W[:2], W[:7] + 100
    fused, padded = np.zeros((6, 6), np.float32), np.full((4, 6), -1, np.float32)
    rows = np.s_[4 * comm.rank : 4 * comm.rank + 4]
    out = {
        "q": Part(fused[:4], q.shape, rows),
        "k": Part(fused[4:], k.shape, ...),  # one head, which both ranks need
        "embedding": Part(padded[: 4 - comm.rank], vocabulary.shape, rows),
    }
    own = {"k": k, "embedding": vocabulary} if comm.rank else {"q": q}
    comm.reshard(own, out=out)
    assert (fused == np.concatenate([q[rows], k])).all()
    assert (padded[: 4 - comm.rank] == vocabulary[rows]).all()
    assert (padded[3] == -1).all() == comm.rank


@pytest.mark.parametrize("source_is_tied", [True, False])
@pytest.mark.parametrize("target", ["untied", "tied", "window"])
@pytest.mark.ranks(2, backends=["local"])
def test_tied_weights_on_either_side(comm, source_is_tied, target):
    own = {"embedding": W, "head": W[:] if source_is_tied else -W}
    memory = np.zeros_like(W)
    head = {
        "untied": memory.copy(),
        "tied": memory[:],
        "window": Part(memory[2:], W.shape, np.s_[2:]),
    }
    out = {"embedding": memory, "head": head[target]}
    arguments = {"out": out} if comm.rank else {"obj": own}
    if target != "untied" and not source_is_tied:
        with pytest.raises(commlib.MismatchError, match=r'\["head"\].* not share memory at the'):
            comm.reshard(**arguments)
        assert not memory.any()
    elif comm.reshard(**arguments):
        assert (memory == W).all() and (target == "window" or (out["head"] == own["head"]).all())


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.ranks(3, backends=["local"])
def test_a_tied_target_takes_one_name_or_equal_copies(comm, check):
    def filled(*offers):
        memory = np.zeros_like(W)
        out = {"embedding": memory, "head": memory[:]} if comm.rank == 2 else None
        comm.reshard([*offers, None][comm.rank], out=out, check=check, strict=True)
        return comm.rank < 2 or (memory == W).all()

    halves = [Part(W[rows], W.shape, rows) for rows in (np.s_[:3], np.s_[3:])]
    assert filled({"embedding": W}, None) and filled(None, {"head": W})
    assert filled({"embedding": W, "head": W.copy()}, None)
    assert filled({"embedding": W}, {"head": W})  # the first and the last stage
    assert filled({"embedding": halves[0]}, {"head": halves[1]})
    with pytest.raises(commlib.MismatchError, match=r'"embedding"\] and \["head"\].*values differ'):
        filled({"embedding": W}, {"head": W + (W == 7)})
    with pytest.raises(commlib.MismatchError, match=r"one memory, but.*float64"):
        filled({"embedding": W}, {"head": W.astype(float)})


@pytest.mark.ranks(2, backends=["local"])
def test_a_tied_target_whose_shard_is_empty_on_one_rank(comm):
    rows = np.s_[: 8 * comm.rank]
    part = Part(np.zeros_like(W[rows]), W.shape, rows)
    comm.reshard({"embedding": W}, out={"embedding": part, "head": part}, strict=True)
    assert (part.array == W[rows]).all()


@pytest.mark.ranks(2, backends=HOSTS)
def test_ints_in_an_index(comm):
    stack = np.arange(96.0).reshape(4, 4, 6)
    own = [Part(stack[e], stack.shape, e) for e in range(comm.rank, 4, 2)]
    indices = [-1, np.s_[:, 2], np.s_[1, ::2, np.int64(3)], np.s_[..., 0], (0, 1, 2)]
    out = [Part(torch.zeros(stack[index].shape).double(), stack.shape, index) for index in indices]
    for part in comm.reshard(own, out=out):
        assert np.array_equal(part.array, stack[part.index])
    elements = [Part(element, (6,), at) for at, element in enumerate(W[1])]
    assert (comm.reshard(elements, out=np.zeros(6, W.dtype)) == W[1]).all()


@pytest.mark.ranks(2, backends=["local"])
def test_a_number_and_an_array_of_no_dimensions_take_each_other(comm):
    own = {"step": np.array(7, np.int32), "rate": torch.tensor(0.5), "count": 3, "scale": 0.25}
    out = {"step": 0, "rate": np.float32(0), "count": torch.tensor(0), "scale": np.zeros((), "f4")}
    got = comm.reshard(None if comm.rank else own, out=out)
    assert got == own and (type(got["step"]), type(got["rate"])) == (int, np.float32)
    for number in (2**31, 0.5, "3"):
        with pytest.raises(commlib.MismatchError, match=r"as int32\[\], but rank 0 has a scalar"):
            comm.reshard(number, out=np.zeros((), np.int32))
    for number in (-1e300, 1e-300):
        with pytest.raises(commlib.MismatchError, match=r"as float32\[\], but rank 0 has a scalar"):
            comm.reshard(number, out=np.ones((), np.float32))
        assert comm.reshard(number, out=np.ones(())) == number
    for number in (0.0, -np.inf):
        assert comm.reshard(number, out=np.ones((), np.float32)) == number
    with pytest.raises(commlib.MismatchError, match=r"as a scalar, but rank 0 has float32\[8"):
        comm.reshard(W, out=0)


@pytest.mark.ranks(1, backends=["local"])
def test_a_part_follows_a_new_index_or_shape(comm):
    part = Part(np.zeros_like(W[0]), W.shape, 0)
    assert (comm.reshard(W, out=part).array == W[0]).all()
    part.index = -1
    assert (comm.reshard(W, out=part).array == W[-1]).all()
    part.shape = W[:3].shape
    assert (comm.reshard(W[:3], out=part).array == W[2]).all()


@pytest.mark.ranks(1, backends=["local"])
def test_a_container_that_is_in_out_twice_takes_both_places_scalars(comm):
    shared = {"inner": {"step": 0}}
    own = {"a": {"inner": {"step": 1}}, "b": {"inner": {"step": 0}}}
    assert comm.reshard(own, out={"a": shared, "b": shared}) == own


@pytest.mark.ranks(2, backends=HOSTS)
def test_out_may_be_obj_element_for_element(comm):
    whole, columns = np.zeros_like(W), np.s_[:, 3 * comm.rank : 3 * comm.rank + 3]
    whole[columns] = W[columns]
    assert (comm.reshard(Part(whole[columns], W.shape, columns), out=whole) == W).all()
    assert (comm.reshard(whole, out=whole) == W).all()
    rows = np.s_[comm.rank :: 2]
    whole[1 - comm.rank :: 2] = 0
    assert (comm.reshard(Part(whole[rows], W.shape, rows), out=whole) == W).all()


def refusals(rank, out):
    """Gives (obj, out, other arguments, what every rank says). Only rank 1 has an `out`."""
    top = Part(out[:4], W.shape, np.s_[4:])
    return [
        ({"v": W}, {"w": out}, {}, r'rank 1 wants \["w"\], but no rank has it'),
        ({"w": W.T}, {"w": out}, {}, r'\["w"\] as float32\[8, 6\], but rank 0 has float32\[6, 8\]'),
        ({"w": W.astype(float)}, {"w": out}, {}, r'\["w"\].*float64.*cast=True'),
        ({"w": W.astype(int)}, {"w": out}, {"cast": True}, r'\["w"\].*has int64'),
        ({"w": 3}, {"w": out}, {}, r'\["w"\].*has a scalar'),
        ({"w": W[: 8 - rank]}, {"w": out}, {}, r'\["w"\].*Wrap a shard in commlib.Part'),
        ({"w": W + rank}, {"w": out}, {}, r'ranks 0 and 1 both have \["w"\], with different'),
        ({"w": out}, {"w": out[::-1]}, {}, r'out\["w"\] overlaps obj\["w"\]'),
        ({"w": out}, {"w": top}, {}, r'out\["w"\] overlaps obj\["w"\]'),
        ({"v": out, "w": W}, {"w": out}, {}, r'out\["w"\] overlaps obj\["v"\]'),
        ({"v": W, "w": W}, {"v": out, "w": top}, {}, r'out\["v"\] and out\["w"\] fill one memory'),
        ({"w": W}, {"w": out}, {"cast": bool(rank)}, r"(?s)cast=False.*cast=True"),
    ]


@pytest.mark.ranks(2, backends=HOSTS)
def test_every_rank_refuses_and_names_the_path(comm):
    memory = np.zeros_like(W)
    for own, out, options, text in refusals(comm.rank, memory):
        with pytest.raises(commlib.MismatchError, match=text):
            comm.reshard(own, out=out if comm.rank else None, **options)
        assert not memory.any()
    for bad, kind in [(object(), commlib.UnsupportedType), (np.broadcast_to(0, 2), ValueError)]:
        with pytest.raises(kind if comm.rank else commlib.MismatchError, match=r'out\["w"\] is a'):
            comm.reshard({"w": W}, out={"w": bad} if comm.rank else None)
    assert (comm.reshard(W + comm.rank, out=memory, check=False) == W + comm.rank).all()


@pytest.mark.parametrize(
    ("shape", "index", "text"),
    [
        ((8, 6), np.s_[:4], r"selects \(4, 6\) of \(8, 6\), but its array is of \(8, 6\)"),
        ((8, 6), np.s_[:, :, :], "3 entries"),
        ((8, 6), np.s_[0], r"selects \(6,\) of \(8, 6\)"),
        ((8, 6), 8, "index 8 is outside"),
        ((8, 6), True, "an int, a slice or a sequence of ints"),
        ((8, 6), range(1, 9), "index 8 is outside"),
        ((8, 6), [True] * 8, "a slice or a sequence of ints"),
        ((8, 6), np.s_[::0], "a slice or a sequence of ints"),
        ((8, 6), [0, 8], "index 8 is outside"),
        (8, (), "sequence of ints"),
    ],
)
def test_a_part_that_makes_no_sense_is_refused_at_once(shape, index, text):
    with pytest.raises(commlib.UsageError, match=text):
        Part(W, shape, index)


@pytest.mark.job
@pytest.mark.parametrize("shared", ["true", "false"])
def test_a_sender_that_is_killed_leaves_out_partly_written_and_says_so(tmp_path, shared):
    source = """
        import os, signal, threading, commlib, numpy as np
        comm = commlib.init(on_peer_loss="isolate", timeout=60)
        pid, half = comm.all_gather(os.getpid())[0], 100_000_000
        if comm.rank < 2:
            rows = np.s_[comm.rank * half : (comm.rank + 1) * half]
            ones = np.broadcast_to(np.uint8(1), half)  # which takes many batches, being packed
            arguments = {"obj": commlib.Part(ones, [2 * half], rows)}
        else:
            out = np.zeros(2 * half, np.uint8)
            arguments = {"out": out}

            def kill():
                while not out[0]:
                    pass
                os.kill(pid, signal.SIGKILL)

            threading.Thread(target=kill).start()
        try:
            comm.reshard(**arguments)
        except commlib.PeerError as error:
            print("blamed", error.rank, "partly written" in str(error))
        print("then", comm.shrink().reshard(7, out=0))
    """
    command = [jobs.WARM, "-m", "commlib", "run", "-n3", "--keep-going"]
    output = jobs.run(
        [*command, jobs.script(tmp_path, source)], {"COMMLIB_SHARED_MEMORY": shared}
    ).output
    assert "[rank 2] blamed 0 True" in output and output.count("then 7") == 2, output
