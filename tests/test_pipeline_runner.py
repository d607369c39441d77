"""The runner, held to one process that sees all the data at once."""

import copy
import dataclasses
import threading
import time
import weakref
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import commlib
from commlib import autograd
from commlib.pipeline import Runner
from commlib.testing import run_ranks

HOST = ["local", "mpi", "torch"]
TIED = [("embedding", "head")]
WORDS, WIDTH = 11, 8


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Apply(nn.Module):
    """A stage with one weight, that computes `function(message, weight)`."""

    def __init__(self, function, seed=0):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(random(WIDTH, seed=seed))

    def forward(self, message):
        return self.function(message, self.weight)


def scale(x, weight):
    return torch.tanh(x * weight)


def total(x, weight):
    return (x * weight).sum()


class Language(nn.Module):
    def __init__(self, stage, stages):
        super().__init__()
        self.first, self.last = stage == 0, stage == stages - 1
        self.mix = nn.Parameter(random(WIDTH, WIDTH, seed=stage + 1) / 2)
        table = nn.Parameter(random(WORDS, WIDTH))
        if self.first:
            self.embedding = table
        if self.last:
            self.head = table

    def forward(self, x):
        x = self.embedding[x] if self.first else x
        x = x + torch.tanh(x @ self.mix)
        return x @ self.head.T if self.last else x


def language_alone(stages):
    whole = nn.Sequential(*(Language(stage, stages) for stage in range(stages)))
    whole[-1].head = whole[0].embedding
    return whole


def token_loss(logits, labels):
    return cross_entropy(logits.flatten(0, 1), labels.flatten())


def text(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(1 + index % 2, length) for index, length in enumerate(lengths)]
    inputs, labels = (
        [torch.randint(WORDS, shape, generator=generator) for shape in shapes] for _ in range(2)
    )
    return inputs, labels, [each.numel() for each in labels]


def loss_alone(whole, inputs, labels):
    """The mean over all tokens, with no micro-batches."""
    joined = [torch.cat([each.flatten() for each in part])[None] for part in (inputs, labels)]
    return token_loss(whole(joined[0]), joined[1])


def assert_close(found, expected):
    assert (found is None) == (expected is None)
    if expected is not None:
        assert (found - expected).norm() <= 1e-5 * expected.norm()


def assert_same_gradients(part, expected):
    for name, parameter in part.named_parameters():
        assert_close(parameter.grad, expected.get_parameter(name).grad)


def gradient_norm(whole):
    return torch.cat([each.grad.flatten() for each in whole.parameters()]).norm()


def check_chain(comm, stages, inputs, schedule="1f1b"):
    """Runs these stages, the last of which returns a loss, here and in one process."""
    whole = copy.deepcopy(nn.Sequential(*stages))
    expected = sum(whole(each) for each in inputs) / len(inputs)
    expected.backward()
    part = stages[comm.rank]
    assert_close(Runner(comm, part, schedule=schedule).step(inputs), expected)
    assert_same_gradients(part, whole[comm.rank])
    return part


@pytest.mark.ranks(1, 2, 3, backends=HOST, deadline=60)
def test_loss_gradients_and_norm_equal_one_processes(comm):
    rank, size = comm.rank, comm.world_size
    for schedule in "1f1b", "gpipe":
        part, whole = Language(rank, size), language_alone(size)
        runner = Runner(comm, part, loss=token_loss, schedule=schedule, tied=TIED)
        # Fewer micro-batches than stages, and more; small messages and large.
        for lengths in [5], [2, 30], [3, 1, 3000, 7, 2500, 2, 9]:
            part.zero_grad()
            whole.zero_grad()
            data = text(lengths)
            expected = loss_alone(whole, *data[:2])
            expected.backward()
            own = data if rank == 0 else ()
            loss = runner.step(*own)
            assert loss.shape == () and not loss.requires_grad
            assert_close(loss, expected)
            assert_close(runner.evaluate(*own), expected)
            assert_same_gradients(part, whole[rank])
            assert_close(runner.grad_norm(), gradient_norm(whole))
        assert_close(
            runner.clip_grad_norm(0.01), nn.utils.clip_grad_norm_(whole.parameters(), 0.01)
        )
        assert_same_gradients(part, whole[rank])

        outputs = runner.forward(iter(data[0]) if rank == 0 else None)
        if rank == size - 1:
            for output, tokens in zip(outputs, data[0], strict=True):
                assert not output.requires_grad
                assert_close(output, whole(tokens))
        else:
            assert outputs is None
        assert runner.forward([]) == ([] if rank == size - 1 else None)


@pytest.mark.ranks(1, 2, backends=["local"], deadline=60)
def test_weights_and_targets(comm):
    part, whole = Language(comm.rank, comm.world_size), language_alone(comm.world_size)
    runner = Runner(comm, part, loss=token_loss, tied=TIED)
    inputs, labels, counts = text([2, 30, 4])
    by_token = loss_alone(whole, inputs, labels)
    by_batch = sum(token_loss(whole(x), y) for x, y in zip(inputs, labels)) / 3
    assert abs(by_token - by_batch) > 0.01
    assert_close(runner.evaluate(inputs, labels), by_batch)
    for form in torch.tensor(counts), list(torch.tensor(counts)), torch.tensor(counts).numpy():
        assert_close(runner.evaluate(inputs, labels, form), by_token)
    first, last = comm.rank == 0, comm.rank == comm.world_size - 1
    own = inputs if first else None, *((labels, counts) if last else ())
    assert_close(runner.evaluate(*own), by_token)

    # A micro-batch with no tokens has a mean of NaN, and must count for nothing.
    by_token.backward()
    ignored = torch.full_like(labels[0], -100)
    assert_close(runner.step([inputs[0], *inputs], [ignored, *labels], [0, *counts]), by_token)
    assert_same_gradients(part, whole[comm.rank])


@pytest.mark.ranks(4, backends=HOST, deadline=90)
def test_replicas_train_as_one_process(comm):
    for stages in 2, 1:
        with comm.mesh(dp=-1, pp=stages) as mesh:
            pp, dp = mesh["pp"], mesh["dp"]
            part, whole = Language(pp.rank, stages), language_alone(stages)
            for name, parameter in part.named_parameters():
                if dp.rank or name == "head":
                    parameter.detach().add_(1)  # the runner must make the copies equal
            runner = Runner(pp, part, loss=token_loss, tied=TIED, replicas=dp)
            optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (part, whole)]
            for step, cut in enumerate([1, 0]):  # replica 0 has less data, and then none
                for _ in range(2):  # the first call's gradients must not be summed again
                    data = text([9, 2, 14, 5, 3], seed=step)
                    own = (
                        slice(cut + dp.rank - 1, None, dp.world_size - 1) if dp.rank else slice(cut)
                    )
                    expected = loss_alone(whole, *data[:2])
                    expected.backward()
                    assert_close(runner.step(*(each[own] for each in data)), expected)
                assert_same_gradients(part, whole[pp.rank])
                assert_close(runner.grad_norm(), gradient_norm(whole))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
            tables = comm.all_gather(part.head if part.last else part.embedding)
            assert all(torch.equal(table, tables[0]) for table in tables)


@pytest.mark.ranks(2, backends=["local"], deadline=60)
def test_parameters_that_some_replicas_leave_unused(comm):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ParameterList(torch.ones(2) for _ in range(3))

        def forward(self, expert):
            return self.experts[expert].sum()

    part, mesh = Routed(), comm.mesh(pp=1, dp=2)
    Runner(mesh["pp"], part, replicas=mesh["dp"]).step([comm.rank])
    assert [each.grad.tolist() for each in part.experts[:2]] == [[0.5, 0.5]] * 2
    assert part.experts[2].grad is None


@pytest.mark.ranks(1, 2, backends=["local"], deadline=60)
def test_tied_copies_that_are_apart_sparse_or_unused(comm):
    class Ends(nn.Module):
        def __init__(self, first, last):
            super().__init__()
            self.first, self.last = first, last
            self.embedding, self.head = (nn.Parameter(random(WORDS, WIDTH, seed=s)) for s in (0, 1))
            self.used, self.unused = (nn.Parameter(torch.ones(())) for _ in range(2))

        def forward(self, x):
            if self.first:
                x = nn.functional.embedding(x, self.embedding, sparse=True) * self.used
            return x @ self.head.T if self.last else x

    part, whole = Ends(comm.rank == 0, comm.rank == comm.world_size - 1), Ends(True, True)
    whole.head, whole.unused = whole.embedding, whole.used
    runner = Runner(comm, part, loss=token_loss, tied=[*TIED, ("used", "unused")])
    data = text([4, 6])
    runner.step(*data)
    loss_alone(whole, *data[:2]).backward()
    for name in ["embedding", "used"] * part.first + ["head", "unused"] * part.last:
        assert_close(part.get_parameter(name).grad, whole.get_parameter(name).grad)
    assert_close(runner.grad_norm(), gradient_norm(whole))


@pytest.mark.ranks(2, backends=HOST, deadline=60)
def test_only_tensors_with_gradients_get_them_and_ignored_ones_get_none(comm):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.ignored = (nn.Parameter(random(WIDTH, seed=seed)) for seed in (0, 1))

        def forward(self, x):
            hidden = x * self.used
            return {
                "hidden": hidden,
                "mask": (x > 0).long(),
                "constant": hidden.detach(),  # the same memory as hidden
                "rest": [x * self.ignored, None, "text"],
            }

    def finish(message, weight):
        wanted = [message[key].requires_grad for key in ("hidden", "mask", "constant")]
        assert wanted == [True, False, False]
        assert message["rest"][0].requires_grad and message["rest"][1:] == [None, "text"]
        return (message["hidden"] * message["mask"] * message["constant"] * weight).mean()

    part = check_chain(comm, [Mixed(), Apply(finish)], [random(n, WIDTH) for n in (2, 9000, 5)])
    if comm.rank == 0:
        assert part.used.grad is not None and part.ignored.grad is None


@commlib.register
@dataclasses.dataclass(frozen=True)
class Hidden:
    values: object
    depth: int


@commlib.register
class Both(NamedTuple):
    left: object
    right: object


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.ranks(3, backends=["local"], deadline=60)
def test_what_stages_may_do_with_their_messages(comm):
    def twice(x, weight):
        x = x * weight
        return x, x, Reverse.apply(x)

    def reentrant(x, weight):
        return sum(checkpoint(lambda w: x * w, weight, use_reentrant=True) for _ in range(2))

    frozen = Apply(scale).requires_grad_(False)
    middles = {
        "passes it on untouched": (scale, lambda x, w: x),
        "changes it in place": (lambda x, w: x * w, lambda x, w: x.relu_() * w),
        "ignores all of it": (scale, lambda x, w: w * 2),
        "slices": (lambda x, w: (x * w)[::2], lambda x, w: (x * w).T[:, 1:].T),
        "gets one tensor twice": (twice, lambda m, w: m[0] * w + m[1] ** 2 + 3 * m[2]),
        "gets classes": (
            lambda x, w: Both(Hidden(x * w, 1), {3: x + w}),
            lambda m, w: m.left.values * m.right[3] * m.left.depth * w,
        ),
        "gets other dtypes": (
            lambda x, w: [(x * w).double(), (x * w) * 1j, (x * w)[:0], w.sum()],
            lambda m, w: m[0].float() * m[1].imag * w + m[2].sum() + m[3],
        ),
        "checkpoints": (scale, lambda x, w: checkpoint(scale, x, w, use_reentrant=False)),
        "checkpoints reentrantly": (
            scale,
            lambda x, w: checkpoint(scale, x, w, use_reentrant=True),
        ),
        "checkpoints a closure": (lambda x, w: x + w, reentrant),
    }
    inputs = [random(rows, WIDTH).abs() for rows in (4, 5000, 3)]
    for first, middle in middles.values():
        check_chain(comm, [Apply(first), Apply(middle, 1), Apply(total, 2)], inputs)
    check_chain(comm, [frozen, Apply(scale), Apply(total)], inputs)
    check_chain(comm, [Apply(scale), frozen, Apply(total)], inputs)


@pytest.mark.ranks(2, backends=HOST, deadline=60, max_buffered_bytes=0)
def test_what_is_in_flight_cannot_be_written_to(comm):
    """With no buffer, a message is read only when the slow stage gets round to it."""
    rows, slow = 5000, []

    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()  # torch makes the input's gradient this parameter's own
            self.shift = nn.Parameter(random(rows, WIDTH))

        def forward(self, x):
            return (x + self.shift).square().mean()

    class Reusing(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.scratch = nn.Parameter(random(WIDTH)), torch.zeros(rows, WIDTH)

        def forward(self, x):
            y = x * self.weight
            y.register_hook(lambda _: time.sleep(0.02 * (comm.rank in slow)))
            return y, self.scratch.copy_(x), self.scratch.numpy()

    def finish(message, weight):
        time.sleep(0.02 * (comm.rank in slow))
        return total(message[0] * message[1] * torch.from_numpy(message[2].copy()).detach(), weight)

    inputs = [random(rows, WIDTH, seed=seed) for seed in range(5)]
    for slow[:] in [0], [1]:
        for schedule in "1f1b", "gpipe":
            first = nn.Sequential(Reusing(), Apply(lambda m, w: m[0] * w))
            check_chain(comm, [first, Shifted()], inputs, schedule)
            part, weight = Apply(finish) if comm.rank else Reusing(), random(WIDTH)
            expected = sum(total(x**3 * weight, weight) for x in inputs) / 5
            assert_close(Runner(comm, part, schedule=schedule).step(inputs), expected)


@pytest.mark.ranks(3, backends=HOST, deadline=60)
def test_micro_batches_that_give_a_stage_nothing_to_differentiate(comm):
    def see(batch, weight):
        return {"text": batch["text"], "image": batch["image"] * weight if "image" in batch else 0}

    def mix(message, weight):
        return message["text"] + message["image"]

    text_only, both = {"text": random(2, WIDTH)}, {"text": random(3, WIDTH), "image": random(WIDTH)}
    for inputs in [both, text_only, both], [text_only, both], [text_only]:
        for last in Apply(total), Apply(total).requires_grad_(len(inputs) == 1):
            check_chain(comm, [Apply(see), Apply(mix), last], inputs)

    runner = Runner(comm, Apply(lambda x, w: (total if comm.rank == 2 else scale)(x, w).detach()))
    with pytest.raises(commlib.UsageError, match="nothing differentiable"):
        runner.step([random(WIDTH)])


@pytest.mark.ranks(4, backends=HOST, deadline=60)
def test_a_micro_batch_of_weight_0_takes_part_in_its_stages_collectives(comm):
    """Each replica holds one shard of every sequence, and only one shard has labels."""
    mesh = comm.mesh(sp=2, pp=2)
    pp, sp = mesh["pp"], mesh["sp"]
    words, labels = torch.randint(WORDS, (2, 1, 6), generator=torch.Generator().manual_seed(0))
    labels[:, :3] = -100

    def model(stage, add_up):
        part = Language(stage, 2)
        part.register_forward_hook(lambda _, __, y: y * add_up(y.sum(1, keepdim=True)).tanh())
        return part

    whole = nn.Sequential(model(0, lambda x: x), model(1, lambda x: x))
    expected = token_loss(whole(words), labels)
    expected.backward()
    part = model(pp.rank, lambda x: autograd.all_reduce(sp, x))
    runner = Runner(pp, part, loss=token_loss, replicas=sp)
    own = [[each.tensor_split(2, 1)[sp.rank]] for each in (words, labels)]
    assert_close(runner.step(*own, [3 * sp.rank]), expected)
    assert_same_gradients(part, whole[pp.rank])


@pytest.mark.ranks(3, backends=["local"], deadline=60)
def test_how_many_micro_batches_a_stage_holds(comm):
    for schedule, most in ("1f1b", 3 - comm.rank), ("gpipe", 8):
        saved, peak = weakref.WeakSet(), []

        def layer(x, weight, saved=saved, peak=peak):
            kept = x + 1  # lives for as long as this micro-batch's graph does
            saved.add(kept)
            peak.append(len(saved))
            return (total if comm.rank == 2 else torch.mul)(kept, weight)

        Runner(comm, Apply(layer), schedule=schedule).step([random(5000, WIDTH)] * 8)
        assert (max(peak), len(saved)) == (most, 0)


@pytest.mark.ranks(2, backends=HOST, deadline=60, max_buffered_bytes=0)
def test_the_next_input_arrives_while_a_stage_computes(comm):
    """With no buffer, a large message can only move into a receive that is already posted."""
    inputs = [random(20_000, WIDTH, seed=seed) for seed in range(6)]
    arrived = []

    def wait_for_the_next(x, weight):
        end = time.monotonic() + 10
        while not arrived and time.monotonic() < end:
            if comm.stats().bytes_received >= 2 * x.nbytes:
                arrived.append(True)
            time.sleep(0.001)
        assert arrived
        return (x * weight).square().mean()

    part = Apply(wait_for_the_next if comm.rank else scale)
    expected = sum((scale(x, part.weight) * part.weight).square().mean() for x in inputs) / 6
    for schedule in "1f1b", "gpipe":
        assert_close(Runner(comm, part, schedule=schedule).step(inputs), expected)


def test_stages_compute_at_the_same_time():
    together = threading.Barrier(2, timeout=20)

    def run(comm):
        def layer(message, weight):
            index, x = message
            if index + comm.rank == 1:  # stage 0 is on its second while stage 1 is on its first
                together.wait()
            return total(x, weight) if comm.rank else (index, x * weight)

        return Runner(comm, Apply(layer)).step([(index, torch.ones(WIDTH)) for index in range(3)])

    for loss in run_ranks(run, 2, deadline=60):
        assert_close(loss, random(WIDTH).square().sum())


def expect(comm, culprit, kind, words):
    """The culprit raises `kind`, and the others name it."""
    if comm.rank == culprit:
        return pytest.raises(kind, match=words)
    return pytest.raises(commlib.PeerError, match=f"stage {culprit} raised.*{words}")


@pytest.mark.ranks(3, backends=HOST, deadline=60)
def test_a_failing_stage_raises_everywhere_and_changes_nothing(comm):
    def fail(_):
        raise KeyError("no such luck")

    def fail_backward(output):
        output.register_hook(fail)
        return output

    faults = [
        (fail, KeyError, "no such luck"),
        (fail_backward, KeyError, "no such luck"),
        (lambda output: [output, object()], commlib.CommError, "(cannot travel|must be a float)"),
    ]
    script = []

    def layer(x, weight):
        output = (total if comm.rank == 2 else scale)(x, weight)
        return script.pop(0)(output) if script else output

    inputs = [random(rows, WIDTH) for rows in (3, 5000, 4, 6000)]
    for schedule in "1f1b", "gpipe":
        part = Apply(layer)
        runner = Runner(comm, part, schedule=schedule)
        loss, gradient = runner.step(inputs), part.weight.grad.clone()
        for culprit in range(3):
            for number, (fault, kind, words) in enumerate(faults):
                if comm.rank == culprit:
                    script[:] = [torch.clone] * ((number + culprit) % 4) + [fault]
                with expect(comm, culprit, kind, words):
                    runner.step(inputs)
                assert torch.equal(part.weight.grad, gradient)
        for call in runner.forward, runner.evaluate:
            script[:] = [fail] * (comm.rank == 1)
            with expect(comm, 1, KeyError, "no such luck"):
                call(inputs)
        assert torch.equal(runner.step(inputs), loss)
        assert_close(part.weight.grad, 2 * gradient)


@pytest.mark.ranks(2, backends=["mpi"], deadline=60)
def test_a_class_that_only_the_sender_has_registered(comm):
    local = dataclasses.make_dataclass("OnlyOnTheSender", ["x"])
    if comm.rank == 0:
        commlib.register(local)
    runner = Runner(comm, Apply(total if comm.rank else lambda m, w: m[0](m[1] * w)))
    ones = torch.ones(WIDTH)
    with expect(comm, 1, commlib.UnsupportedType, "commlib.register"):
        runner.step([(local, ones)] * 4)
    assert_close(runner.step([(torch.clone, ones)] * 4), random(WIDTH).square().sum())


@pytest.mark.ranks(4, backends=["local"], deadline=60)
def test_faults_reach_the_other_replicas(comm):
    mesh = comm.mesh(dp=2, pp=2)
    pp, dp = mesh["pp"], mesh["dp"]
    part = Apply(total if pp.rank else scale)
    runner = Runner(pp, part, replicas=dp)
    inputs = [random(2, WIDTH)]
    kind = RuntimeError if comm.rank == 2 else commlib.PeerError
    with pytest.raises(kind, match="stage 0 of replica 1"):
        runner.step([random(2, WIDTH + dp.rank)])
    with pytest.raises(commlib.MismatchError, match="some replicas gave weights"):
        runner.step(inputs, weights=[3] if dp.rank else None)
    assert part.weight.grad is None

    other = Apply(scale).double() if comm.rank == 3 else part
    with pytest.raises(commlib.MismatchError, match=r"stage 1 has weight float32\[8\].*float64"):
        Runner(pp, other, replicas=dp)
    for wrong in pp, comm:
        with pytest.raises(commlib.MismatchError, match="must join ranks that hold the same stage"):
            Runner(pp, part, replicas=wrong)
    with pytest.raises(commlib.MismatchError, match="same axis"):
        Runner(pp, part, replicas=dp if pp.rank else None)
    with pytest.raises(commlib.CommError, match="replicas must be a communicator"):
        Runner(pp, part, replicas=2 if pp.rank else dp)


@pytest.mark.ranks(2, backends=["local"], deadline=60)
def test_bad_arguments_raise_everywhere(comm):
    part, usage = Language(comm.rank, 2), commlib.UsageError
    good = {"module": part, "loss": token_loss, "tied": TIED}
    for change, words in [
        ({"module": len}, "must be a torch.nn.Module"),
        ({"loss": 3}, "loss must be a function"),
        ({"loss": Apply(total)}, "loss has parameters that module lacks"),
        ({"schedule": "1F2B"}, "schedule must be one of"),
        ({"tied": [part.mix]}, "pairs of parameter names"),
        ({"tied": TIED[0]}, "pairs of parameter names"),
        ({"tied": TIED * 2}, "one parameter twice"),
        ({"tied": [("embedding", "haed")]}, "'haed', but the module's parameters are mix, head"),
    ]:
        with expect(comm, 1, usage, words):
            Runner(comm, **good | (change if comm.rank else {}))
    for change, words in [
        ({"schedule": ["1f1b", "gpipe"][comm.rank]}, "one schedule"),
        ({"tied": TIED * comm.rank}, "the same tied"),
        ({"tied": [("embedding", "mix")]}, r"float32\[11, 8\] but mix .* float32\[8, 8\]"),
    ]:
        with pytest.raises(commlib.MismatchError, match=words):
            Runner(comm, **good | change)

    runner = Runner(comm, **good)
    inputs, labels, counts = data = text([2, 3])
    for culprit, arguments, words in [
        (0, (), "micro_batches must be a list.*not None"),
        (0, (inputs[0], labels), "not a Tensor"),
        (0, (inputs, {"labels": labels}), "targets must be a list"),
        *((0, (inputs, labels, [1, bad]), r"weights\[1\]") for bad in (-1, "2", None, torch.nan)),
    ]:
        with expect(comm, culprit, usage, words):
            runner.step(*(() if comm.rank else arguments))
    for arguments, words in [
        ((inputs, labels[:1]), "2 micro-batches but 1 targets"),
        ((inputs, labels, counts * 2), "2 micro-batches but 4 weights"),
        ((inputs, labels, [0, 0]), "every weight is 0"),
        (([],), "no micro-batches"),
    ]:
        with pytest.raises(usage, match=words):
            runner.step(*(() if comm.rank else arguments))
    with expect(comm, 0, commlib.UnsupportedType, "cannot travel"):
        runner.step(inputs, [object(), object()])
    with pytest.raises(usage, match="under no_grad.*call evaluate"), torch.no_grad():
        runner.step(*data)
    with expect(comm, 1, usage, "max_norm"):
        runner.clip_grad_norm(-1 if comm.rank else 1)
    with expect(comm, 1, usage, "pass Runner.loss="):
        Runner(comm, part).step(*data)
    with expect(comm, 1, usage, r"one element, not torch.float32\[1, 2, 11\]"):
        Runner(comm, part).step(inputs)
    for other in lambda: runner.evaluate(*data), runner.grad_norm:
        with pytest.raises(commlib.MismatchError, match="must all make one call"):
            other() if comm.rank else runner.step(*data)
    assert all(each.grad is None for each in part.parameters())
    assert runner.grad_norm() == 0
    assert_close(runner.step(*data), loss_alone(language_alone(2), inputs, labels))


@pytest.mark.ranks(2, backends=["local"], deadline=60)
def test_half_precision_stages_give_a_float32_loss_and_norm(comm):
    for dtype in torch.float16, torch.bfloat16:
        part = Apply(total if comm.rank else torch.mul).to(dtype)
        nn.init.ones_(part.weight)
        runner = Runner(comm, part)
        loss = runner.step([torch.full((WIDTH,), value, dtype=dtype) for value in (1, 2, 4)])
        assert loss.dtype == torch.float32
        assert_close(loss, torch.tensor(WIDTH * 7 / 3))
        part.weight.grad.fill_(2**15)  # the norm is past float16's range
        assert_close(runner.grad_norm(), torch.tensor(2.0**17))


@pytest.mark.ranks(4, backends=HOST, deadline=90, max_buffered_bytes=0)
def test_no_schedule_depends_on_buffering(comm):
    part, whole = Language(comm.rank, 4), language_alone(4)
    data = text([9000] * 9)
    expected = sum(token_loss(whole(x), y) * y.numel() for x, y in zip(*data[:2])) / sum(data[2])
    for schedule in "1f1b", "gpipe":
        runner = Runner(comm, part, loss=token_loss, schedule=schedule, tied=TIED)
        assert_close(runner.step(*data), expected)
    assert_close(runner.evaluate(*data), expected)
