"""commlib.sequence against one process."""

import sys
from functools import partial

import jobs
import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import commlib
from commlib import sequence
from commlib.sequence import ImageExchange, Layout
from commlib.testing import run_ranks

sdpa = partial(scaled_dot_product_attention, enable_gqa=True)


def ranks(*sizes):
    return pytest.mark.ranks(*sizes, backends=["local", "mpi", "torch"], deadline=60)


def randoms(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()
        for shape in shapes
    ]


def own(x):
    return x.detach().requires_grad_()


def converter(framework):
    """To the framework's array, and back."""
    module = pytest.importorskip({"jax": "jax.numpy"}.get(framework, framework))
    return module.asarray, getattr(module, "asnumpy", np.asarray)


def check_padding(framework):
    make, read = converter(framework)
    for dtype, value in [("float32", -np.inf), ("int32", -100), ("bool", True)]:
        for length, multiple, padded in [(5, 4, 8), (6, 3, 6), (0, 2, 0)]:
            values = np.arange(2 * length * 3).reshape(2, length, 3).astype(dtype)
            x = make(values)
            result = sequence.pad(x, -2, multiple, value)
            assert (type(result), result.dtype) == (type(x), x.dtype)
            widths = [(0, 0), (0, padded - length), (0, 0)]
            np.testing.assert_equal(read(result), np.pad(values, widths, constant_values=value))
            np.testing.assert_equal(read(sequence.unpad(result, 1, length)), values)


def check_layout_and_counts(comm, framework):
    make, read = converter(framework)
    for length in (5, 8, 0):
        layout, values = Layout(comm, length), np.arange(2 * length, dtype="i4").reshape(2, length)
        block = -(-length // comm.world_size)
        mine = slice(comm.rank * block, (comm.rank + 1) * block)
        x, expected = make(values), values[:, mine]
        assert layout.lengths == tuple(comm.all_gather(expected.shape[1]))
        assert layout.offset == min(mine.start, length)
        assert type(layout.positions(x)) is type(x)
        assert read(layout.positions(x)).tolist() == list(range(length))[mine]
        assert len(layout.positions(x, pad=0)) == block

        filled = sequence.pad(x, 1, comm.world_size, -1)
        exact, padded = layout.shard(x), layout.shard(x, pad=-1)
        np.testing.assert_equal(read(padded), read(filled)[:, mine])
        for shard in (exact, layout.shard(filled), layout.unpad(padded)):
            np.testing.assert_equal(read(shard), expected)
        for shard in (exact, padded):
            whole = layout.gather(shard)
            assert type(whole) is type(x)
            np.testing.assert_equal(read(whole), values)

    # Images a, b and c on 4 ranks, whose shards are 2, 2, 2 and 1 wide.
    mask = np.array([[c != "." for c in row] for row in (".aaab..", "bb...cc")])
    images = ImageExchange(Layout(comm, 7), make(mask), make(np.array([3, 3, 2], "i4")))
    sent = [(1, 2, 0, 0), (2, 0, 1, 0), (0, 0, 1, 1), (0, 0, 0, 0)]
    assert list(images.images) == [[0], [1], [2], []][comm.rank]
    assert images.send_counts == sent[comm.rank]
    assert images.recv_counts == tuple(row[comm.rank] for row in sent)
    assert type(images.local_mask) is type(x)
    np.testing.assert_equal(read(images.local_mask), mask[:, 2 * comm.rank : 2 * comm.rank + 2])


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_padding_layout_and_counts_in_every_framework(framework):
    check_padding(framework)
    run_ranks(lambda comm: check_layout_and_counts(comm, framework), 4, deadline=60)


@pytest.mark.gpu
@pytest.mark.ranks(4, backends=["nccl"], deadline=60)
def test_padding_layout_and_counts_in_cupy(comm):
    check_padding("cupy")
    check_layout_and_counts(comm, "cupy")


def test_bad_padding_is_refused():
    x = np.zeros((2, 4), np.uint8)
    for call, text in [
        (lambda: sequence.pad([1], 0, 2), "not a list"),
        (lambda: sequence.pad(x, 2, 2), "no dim 2"),
        (lambda: sequence.pad(x, 1, 0), "multiple"),
        (lambda: sequence.pad(x, 1, 2.0), "multiple"),
        (lambda: sequence.pad(x, 1, 3, -100), "uint8 cannot be padded with -100"),
        (lambda: sequence.pad(x, 1, 2, 0.5), "cannot be padded with 0.5"),
        (lambda: sequence.pad(x, 1, 3, np.nan), "cannot be padded with nan"),
        (lambda: sequence.pad(x, 1, 3, "0"), "must be a number"),
        (lambda: sequence.unpad(x, 1, 5), "fewer than length=5"),
        (lambda: sequence.unpad(x, 1, -1), "length"),
    ]:
        with pytest.raises(commlib.CommError, match=text):
            call()


def test_no_torch_is_needed():
    source = """if True:
        import sys
        sys.modules["torch"] = None
        import numpy as np
        from commlib import sequence, testing

        def rank(comm):
            layout, mask = sequence.Layout(comm, 3), np.ones((1, 3), bool)
            assert layout.gather(layout.shard(sequence.pad(mask, 1, 2), pad=0)).shape == (1, 3)
            return sequence.ImageExchange(layout, mask, [3]).send_counts

        print(testing.run_ranks(rank, 2))
    """
    result = jobs.run([sys.executable, "-c", source])
    assert result.output.strip() == "[(2, 1), (0, 0)]"


def check_attention(comm, batch, length, heads, key_heads, pad=None, wrap=None, **options):
    layout = Layout(comm, length)
    shapes = [(heads, length, 4), (key_heads, length, 4), (key_heads, length, 3)]
    *whole, weights = randoms(*[(batch, *shape) for shape in (*shapes, (heads, length, 3))])
    expected = sdpa(*whole, **options)
    (expected * weights).sum().backward()

    attend = sequence.wrap_attention(sdpa)
    shards = [own(layout.shard(x, 2, pad=pad)) for x in whole]
    run = partial(attend, layout, **options)
    result = run(*shards) if wrap is None else wrap(run, *shards)
    (result * layout.shard(weights, 2, pad=pad).detach()).sum().backward()
    zeros = None if pad is None else 0
    assert_close(result, layout.shard(expected, 2, pad=zeros))
    for shard, x in zip(shards, whole):
        assert_close(shard.grad, layout.shard(x.grad, 2, pad=zeros))


@ranks(1, 2, 3, 4)
def test_attention_has_one_process_output_and_gradients(comm):
    for batch, length, heads, key_heads in [
        (1, 5, 2, 2),  # on 4 ranks, padding covers two shards, and two ranks have no head
        (3, 12, 7, 7),  # no padding
        (2, 7, 12, 3),  # groups that span ranks
        (1, 2, 10, 2),
        (2, 9, 4, 1),
    ]:
        for causal, pad in [(False, None), (False, 9), (True, None)]:
            check_attention(comm, batch, length, heads, key_heads, pad, is_causal=causal)
    documents = torch.tensor([0, 0, 1, 1, 1])
    check_attention(comm, 2, 5, 3, 3, attn_mask=documents[:, None] == documents)


@ranks(2)
def test_attention_under_activation_checkpointing(comm):
    for reentrant in (False, True):
        for heads in (1, 3):  # with 1, rank 1 has nothing of its own to recompute
            check_attention(comm, 1, 5, heads, 1, wrap=partial(checkpoint, use_reentrant=reentrant))


@ranks(3)
def test_other_axes_and_a_bias_for_each_head(comm):
    def attention(q, k, v, bias):  # [batch, tokens, heads, width]
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) + bias
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)

    layout = Layout(comm, 7)
    *whole, bias = randoms(*[(2, 7, 4, 3)] * 3, (4, 7, 7))
    attention(*whole, bias).sin().sum().backward()
    attend = sequence.wrap_attention(attention, seq_dim=1, heads_dim=-2)
    own_bias = own(bias)  # the only tensor that needs a gradient
    result = attend(layout, *[layout.shard(x.detach()) for x in whole], own_bias[layout.heads(4)])
    (layout.gather(result).sin().sum() / comm.world_size).backward()
    assert_close(comm.all_reduce(own_bias.grad), bias.grad)


def test_a_layer_costs_two_exchanges_each_way():
    def rank(comm):
        layout, (x,) = Layout(comm, 4), randoms((1, 2, 2, 2))
        counts = [comm.stats().messages_sent]
        comm.all_to_all([x, x])
        counts.append(comm.stats().messages_sent)
        sequence.wrap_attention(sdpa)(layout, x, x, x).sum().backward()
        return np.diff([*counts, comm.stats().messages_sent])

    for one_exchange, layer in run_ranks(rank, 2, deadline=30):
        assert layer == 4 * one_exchange > 0


@ranks(1, 4)
def test_token_mean_weighs_tokens_equally(comm):
    layout, (losses,) = Layout(comm, 5), randoms((2, 5))
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 0, 0, 1]])
    for counted in (mask.bool(), mask, None):
        for pad in (None, 1):
            weights = torch.ones(2, 5) if counted is None else mask
            shard = own(layout.shard(losses.where(weights > 0, torch.nan), pad=pad))
            given = None if counted is None else layout.shard(counted, pad=pad)
            mean = sequence.token_mean(layout, shard, given)
            mean.backward()
            assert_close(mean, losses[weights > 0].mean())
            assert_close(layout.gather(shard.grad), weights.double() / weights.sum())
    assert sequence.token_mean(layout, layout.shard(losses), layout.shard(mask * 0)) == 0
    large = torch.full((2, layout.local_length), 6e4, dtype=torch.float16)
    assert sequence.token_mean(layout, large) == 6e4

    with comm.mesh(dp=min(2, comm.world_size), sp=-1) as mesh:
        batches = [losses[:1, :3], losses[1:]][: mesh["dp"].world_size]
        mine = batches[mesh["dp"].rank]
        layout = Layout(mesh["sp"], mine.shape[1])
        mean = sequence.token_mean(layout, layout.shard(mine), over=comm)
        assert_close(mean, torch.cat(batches, 1).mean())


def image_batches():
    yield np.zeros((2, 5), bool), []
    yield np.ones((1, 2), bool), [2]  # fewer tokens, and fewer images, than ranks
    generator = np.random.default_rng(0)
    for batch, length, images in [(1, 9, 2), (3, 7, 1), (2, 11, 3), (3, 5, 5), (4, 13, 7)]:
        mask = generator.random((batch, length)) < 0.6
        yield mask, generator.multinomial(mask.sum(), [1 / images] * images).tolist()


@ranks(1, 2, 3, 4)
def test_image_tokens_reach_their_placeholders(comm):
    for mask, counts in image_batches():
        mask, layout = torch.from_numpy(mask), Layout(comm, mask.shape[1])
        text, weights, *encoded = randoms(*[(*mask.shape, 3)] * 2, *[(n, 3) for n in counts])
        expected = text.masked_scatter(mask[..., None], torch.cat(encoded)) if counts else text
        (expected * weights).sum().backward()

        images, block = ImageExchange(layout, mask, counts), -(-len(counts) // comm.world_size)
        assert list(images.images) == list(range(len(counts)))[comm.rank * block :][:block]
        for pad in (None, 0):
            mine = [own(encoded[i]) for i in images.images]
            tokens, shard = torch.cat(mine) if mine else None, own(layout.shard(text, pad=pad))
            merged = images.merge(shard, tokens)
            (merged * layout.shard(weights.detach(), pad=pad)).sum().backward()
            assert_close(merged, layout.shard(expected, pad=pad))
            assert_close(shard.grad, layout.shard(text.grad, pad=pad))
            assert_close([x.grad for x in mine], [encoded[i].grad for i in images.images])
        came = images.exchange(tokens)
        assert len(came) == sum(images.recv_counts)
        if counts:
            assert_close(came, layout.shard(expected)[images.local_mask])


@ranks(3)
def test_bad_input_on_one_rank_raises_on_all(comm):
    odd, layout = comm.rank == 1, Layout(comm, 6)
    mask = torch.tensor([[0, 1, 1, 1, 0, 0]]).bool()
    images, q, text = (
        ImageExchange(layout, mask, [1, 2]),
        torch.ones(1, 4, 2, 3),
        torch.ones(1, 2, 3),
    )
    tokens = torch.ones(sum(images.send_counts), 3)

    def attend(function):
        sequence.wrap_attention(function)(layout, q, q, q)

    for call, good, bad, message in [
        (lambda n: Layout(comm, n), 6, 7, "length 7"),
        (lambda n: Layout(comm, n), 6, -1, "at least 0"),
        (layout.gather, text, text[:, :1], "shard of 6 tokens has 2"),
        (layout.gather, text.numpy(), [1, 2], "not a list"),
        (lambda k: sequence.to_heads(layout, q, k), q, q[:, :3], "must divide"),
        (lambda k: sequence.to_heads(layout, q, k), q, q[:, :2], r"\[1, 2, \*, 3\]"),
        (lambda k: sequence.to_heads(layout, q, k), q, q.numpy(), "torch tensor"),
        (lambda x: sequence.to_sequence(layout, x), q.repeat(1, 1, 3, 1), q, "all 6 tokens"),
        (attend, sdpa, lambda *x: (sdpa(*x), None), "not a tuple"),
        (attend, sdpa, lambda *x: sdpa(*x).transpose(1, 2), "must keep the tokens"),
        (attend, sdpa, lambda *x: sdpa(*x).half(), "float16"),
        (attend, sdpa, lambda *x: int("the kernel"), "the kernel"),
        (lambda m: sequence.token_mean(layout, text, m), None, text, "bool or integer"),
        (lambda n: ImageExchange(layout, mask, n), [1, 2], [1, 3], "3 placeholders.*4 tokens"),
        (lambda n: ImageExchange(layout, mask, n), [1, 2], [2, 1], "checksum"),
        (lambda n: ImageExchange(layout, mask, n), [1, 2], [4, -1], "whole number"),
        (lambda m: ImageExchange(layout, m, [3]), mask, mask.flip(1), "checksum"),
        (lambda m: ImageExchange(layout, m, [3]), mask, mask[:, :2], "whole sequence"),
        (images.exchange, tokens, tokens[:1], r"shape \[2, \.\.\.\]"),
        (images.exchange, tokens, None, "2 image tokens"),
        (images.exchange, tokens, tokens.double(), "float64"),
        (lambda t: images.merge(text, t), tokens, tokens[:, :2], r"shape \[2, 3\]"),
        (lambda x: images.merge(x, tokens), text, text.repeat(2, 1, 1), "2 rows"),
    ]:
        with pytest.raises((commlib.CommError, ValueError), match=message):
            call(bad if odd else good)
    with pytest.raises(commlib.UsageError, match="whole sequence of 6"):
        layout.shard(text)
    assert_close(images.merge(text, tokens), text)
