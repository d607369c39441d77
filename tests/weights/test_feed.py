"""The feed's calls and promises, between jobs of one rank."""

import enum
import logging
import threading
import time
import tracemalloc
from dataclasses import dataclass

import jobs as launching
import numpy as np
import pytest
import torch
from feeds import LOOPBACK, blank, equal, jobs_in_this_process, model, until

import commlib
from commlib import ArraySpec, CommTimeout, MismatchError, PeerError, UsageError, weights
from commlib.weights import deltas, pulling, snapshots, targets

MIB = 1 << 20


@pytest.fixture
def jobs():
    with jobs_in_this_process() as made:
        yield made


@pytest.fixture
def feed(jobs):
    """A publisher, and a subscriber that holds its version 0."""
    publisher = jobs.publisher()
    subscriber = jobs.subscriber(publisher, out=blank(model(0)), name="one")
    assert step(publisher, subscriber, model(0)) > 800_000
    return publisher, subscriber


def step(publisher, subscriber, tree):
    """Moves one version, and gives the bytes that it took."""
    before = sum(each.bytes_sent for each in publisher.subscribers())
    version = publisher.publish(tree)
    assert subscriber.update(at_least=version) == version
    assert equal(subscriber.out, tree)
    return sum(each.bytes_sent for each in publisher.subscribers()) - before


def staged(subscriber):
    copy = subscriber._follower.staging.current
    return copy and copy.receipt.offer.mark[1]


def test_only_changes_travel(feed):
    publisher, subscriber = feed
    assert 5_000 < step(publisher, subscriber, model(1)) < 16_000
    assert 0 < step(publisher, subscriber, model(1)) < 200
    assert 700_000 < step(publisher, subscriber, model(2, share=1)) < 810_000
    publisher.wait()
    assert [(each.name, each.version) for each in publisher.subscribers()] == [("one", 3)]


def test_without_deltas_every_version_travels_whole(jobs):
    publisher = jobs.publisher(deltas=False)
    subscriber = jobs.subscriber(publisher, out=blank(model(0)))
    assert all(step(publisher, subscriber, model(version)) > 800_000 for version in range(2))


def test_out_changes_only_inside_update_and_the_source_may_change_after_publish(feed):
    publisher, subscriber = feed
    for version in (5, 9):
        publisher.publish(tree := model(version), version=version)
        tree["large"][:] = 0
    until(lambda: staged(subscriber) == 9)
    assert equal(subscriber.out, model(0)) and subscriber.version == 0
    with pytest.raises(CommTimeout, match="0 of 1 subscribers have applied version 9 .one has 0"):
        publisher.wait(timeout=0.05)
    with pytest.raises(CommTimeout, match="version 10 or later: it has received version 9"):
        subscriber.update(at_least=10, timeout=0.05)
    assert equal(subscriber.out, model(0))
    assert subscriber.update() == subscriber.update() == 9 and equal(subscriber.out, model(9))
    assert publisher.publish(model(10)) == 10


def test_a_subscriber_may_come_first_and_follows_the_next_trainer_down(jobs):
    address = f"127.0.0.1:{launching.free_ports(1)[0]}"
    subscriber = jobs.subscriber(address, out=blank(model(0)))
    assert subscriber.update() is None
    with pytest.raises(CommTimeout, match=f"no publisher is at {address}"):
        subscriber.update(at_least=0, timeout=0)
    with pytest.raises(PeerError, match="no publisher"):
        subscriber.send("lost")
    with jobs.publisher(address) as publisher:
        publisher.publish(model(7), version=7)
        assert subscriber.update(at_least=0) == 7
    assert subscriber.update() == 7 and equal(subscriber.out, model(7))
    with jobs.publisher(address) as publisher:  # the same number, with other weights
        publisher.publish(model(8), version=7)
        until(publisher.subscribers)
        assert publisher.subscribers()[0].version is None
        until(lambda: subscriber.update() and equal(subscriber.out, model(8)))
    jobs.publisher(address).publish(model(3), version=3)
    until(lambda: subscriber.update() == 3)
    assert equal(subscriber.out, model(3))


def test_a_server_that_restarts_counts_once_in_wait(jobs):
    publisher = jobs.publisher()
    publisher.publish({"w": np.ones(2)})

    def serve_and_leave(name):
        with jobs.subscriber(publisher, out={"w": np.zeros(2)}, name=name) as subscriber:
            subscriber.update(at_least=0)
            until(lambda: [each.version for each in publisher.subscribers()] == [0])
        until(lambda: not publisher.subscribers())

    serve_and_leave("a")
    serve_and_leave("a")
    with pytest.raises(commlib.CommTimeout, match="1 of 2 subscribers"):
        publisher.wait(2, timeout=0.1)
    serve_and_leave("b")
    publisher.wait(2)


def test_a_dead_trainers_version_does_not_satisfy_at_least(jobs):
    address = f"127.0.0.1:{launching.free_ports(1)[0]}"
    subscriber = jobs.subscriber(address, out=blank(model(0)))
    with jobs.publisher(address) as publisher:
        publisher.publish(model(10), version=10)
        assert subscriber.update(at_least=0) == 10
    publisher = jobs.publisher(address)
    publisher.publish(model(5), version=5)

    def waits():
        try:
            assert subscriber.update(at_least=6, timeout=0) == 10  # until version 5 has arrived
        except CommTimeout:
            return True

    until(waits)
    assert equal(subscriber.out, model(10))
    publisher.publish(model(6), version=6)
    assert subscriber.update(at_least=6) == 6 and equal(subscriber.out, model(6))


def test_views_that_differ_only_in_byte_order_are_not_tied(jobs):
    values = np.arange(4, dtype="f4")
    tree, publisher = {"a": values, "b": values.view(">f4")}, jobs.publisher()
    subscriber = jobs.subscriber(publisher, out={name: np.zeros(4, "f4") for name in tree})
    publisher.publish(tree)
    assert subscriber.update(at_least=0) == 0 and equal(subscriber.out, tree)


def test_a_server_that_changes_its_own_weights(feed):
    publisher, subscriber = feed
    subscriber.verify()
    for name in ("small", "last"):
        subscriber.out[name][-1] ^= 1
        with pytest.raises(MismatchError, match=rf'out\["{name}"\] does not hold .* version 0'):
            subscriber.verify()
        assert subscriber.update() == 0 and equal(subscriber.out, model(0))
    subscriber.out["large"][:] = 0
    assert 5_000 < step(publisher, subscriber, model(1)) < 16_000
    for version in (2, 3):  # after which no staged copy has version 1
        publisher.publish(model(version))
        until(lambda: staged(subscriber) == version)  # noqa: B023
    subscriber.verify()


def test_a_server_that_replaces_or_retypes_its_arrays(jobs):
    publisher, tree = jobs.publisher(), {"w": np.arange(50_000, dtype=np.float32)}
    subscriber = jobs.subscriber(publisher, out=blank(tree), cast=True)
    for dtype in (np.float32, np.float32, np.float64, np.float32):
        subscriber.out["w"] = np.zeros(50_000, dtype)
        tree["w"] += 1
        step(publisher, subscriber, tree)
        subscriber.verify()


@pytest.mark.parametrize("damage", [lambda d: d[:-1] + bytes([d[-1] ^ 4]), lambda d: d[:9]])
def test_a_corrupted_delta_is_followed_by_the_whole(feed, monkeypatch, caplog, damage):
    publisher, subscriber = feed
    encode = deltas.encode
    with monkeypatch.context() as patch:
        patch.setattr(deltas, "encode", lambda *each: (d := encode(*each)) and damage(d))
        assert step(publisher, subscriber, model(1)) > 800_000
    assert "a delta for version 1 gave the wrong bytes" in caplog.text
    assert step(publisher, subscriber, model(2)) < 16_000


def test_a_corrupted_base_or_whole_never_reaches_out(feed, monkeypatch):
    publisher, subscriber = feed
    subscriber._follower.staging.current.pieces[0][1][77] ^= 1
    wholes, calls = snapshots.Snapshots.wholes, []

    def damaged_once(*arguments):
        calls.append(arguments)
        return [each ^ (len(calls) == 1) for each in wholes(*arguments)]

    monkeypatch.setattr(snapshots.Snapshots, "wholes", damaged_once)
    step(publisher, subscriber, model(1))
    assert len(calls) == 2


def test_an_interrupt_in_mid_update_leaves_one_whole_version(feed, monkeypatch):
    publisher, subscriber = feed
    calls = []

    def interrupted(values, *_):
        calls.append(values)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return values

    monkeypatch.setattr(targets, "as_target", interrupted)
    publisher.publish(model(1))
    with pytest.raises(KeyboardInterrupt):
        subscriber.update(at_least=1)
    assert subscriber.version == 1 and equal(subscriber.out, model(1))
    publisher.wait()


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"small": np.zeros(99, np.uint16)}, r'\["small"\] as uint16\[99\]'),
        ({"small": np.zeros(100, np.int8)}, r'\["small"\] as int8\[100\]'),
        ({"smal": np.zeros(100, np.uint16)}, r'\["smal"\], but no rank has it.*\["small"\]'),
    ],
)
def test_a_server_whose_model_does_not_fit(feed, jobs, caplog, change, text):
    publisher, subscriber = feed
    misfit = jobs.subscriber(publisher, out=blank(model(0)) | change, name="misfit")
    for at_least in (0, 0, None):
        with pytest.raises(MismatchError, match=text):
            misfit.update(at_least=at_least)
    for version in (1, 2):
        step(publisher, subscriber, model(version))
    until(lambda: "misfit" in caplog.text)
    assert {(r.name, r.levelno) for r in caplog.records} == {("commlib", logging.WARNING)}
    assert len(caplog.records) == 1 and not any(each.any() for each in misfit.out.values())


def test_a_layout_that_changes_works_where_it_fits_and_is_refused_by_name_otherwise(feed):
    publisher, subscriber = feed
    publisher.publish({"new": np.ones(3)} | model(1))
    with pytest.warns(UserWarning, match=r'wants \["new"\]') as caught:
        assert subscriber.update(at_least=1) == 1
    assert caught[0].filename == __file__ and equal(subscriber.out, model(1))
    publisher.publish(model(2) | {"last": np.ones(3, np.uint16)})
    with pytest.raises(MismatchError, match=r'version 2, .*\["last"\]'):
        subscriber.update(at_least=2)
    assert subscriber.version == 1 and equal(subscriber.out, model(1))
    step(publisher, subscriber, model(3))


@pytest.mark.parametrize("is_refused_first", [False, True])
@pytest.mark.parametrize("last", [np.ones(3, np.uint16), np.ones(100_000, np.float32)])
def test_a_server_that_changes_out_to_fit_a_new_layout(feed, last, is_refused_first):
    publisher, subscriber = feed
    publisher.publish(tree := model(1) | {"last": last})
    if is_refused_first:
        with pytest.raises(MismatchError, match=r'\["last"\]'):
            subscriber.update(at_least=1)
    subscriber.out["last"] = np.zeros_like(last)
    assert subscriber.update(at_least=1) == 1 and equal(subscriber.out, tree)


def test_update_gives_no_version_for_weights_that_it_could_not_restore(feed):
    publisher, subscriber = feed
    publisher.close()
    subscriber.out["small"] = np.zeros(3)
    with pytest.raises(MismatchError, match="small"):
        subscriber.verify()
    assert subscriber.update() is None and subscriber.version is None


def test_strict_and_leaves_that_cannot_travel(jobs):
    publisher, tree = jobs.publisher(), {"w": np.ones(3), "extra": np.ones(2), "odd": object()}
    publisher.publish(tree)
    with pytest.raises(MismatchError, match=r'wants \["extra"\]'):
        jobs.subscriber(publisher, out={"w": np.zeros(3)}, strict=True).update(at_least=0)
    with pytest.raises(MismatchError, match=r'obj\["odd"\] is .*object'):
        jobs.subscriber(publisher, out={"odd": 0}, strict=False).update(at_least=0)


class Colour(enum.Enum):
    RED = 1


@dataclass
class State:
    layers: list
    step: int


def test_a_function_makes_out_for_each_new_tree(jobs):
    commlib.register(State)
    publisher, seen = jobs.publisher(dtype=torch.bfloat16), []

    def make(specs):
        seen.append(specs)
        assert threading.current_thread() is threading.main_thread()
        layers = [torch.zeros(each.shape, dtype=torch.bfloat16) for each in specs["s"]["layers"]]
        return {**specs, "s": State(layers, -1)}

    subscriber = jobs.subscriber(publisher, out=make)
    assert subscriber.out is None
    for version, count in enumerate([1, 1, 2]):
        layers = [torch.full((2, 3), version + 0.3) for _ in range(count)]
        publisher.publish({"s": State(layers, version), 'a"][': 1, (1, "]"): 2, Colour.RED: 3})
        assert subscriber.update(at_least=version) == subscriber.out["s"].step == version
        assert torch.equal(torch.stack(subscriber.out["s"].layers), torch.stack(layers).bfloat16())
    spec = ArraySpec((2, 3), "bfloat16", "torch", "cpu")
    assert [each["s"] for each in seen] == [
        {"layers": [spec], "step": 0},
        {"layers": [spec, spec], "step": 2},
    ]
    assert list(seen[0])[1:3] == ['a"][', (1, "]")]


def test_records_text_and_empty_arrays(jobs):
    record = np.dtype([("a", "u1"), ("b", "f8")], align=True)
    tree = {"r": np.zeros((9000, 2), record), "t": np.array(["ab", "c"]), "e": np.ones((0, 3))}
    publisher, out = jobs.publisher(), blank(tree)
    out["r"] = commlib.Part(np.zeros(9000, record), (9000, 2), np.s_[:, 1])
    subscriber = jobs.subscriber(publisher, out=out)
    for version in range(3):
        tree["r"]["b"][version] = 1.5
        subscriber.update(at_least=publisher.publish(tree))
        assert np.array_equal(out["r"].array, tree["r"][:, 1]) and out["t"].tolist() == ["ab", "c"]
        subscriber.verify()


def test_messages_keep_their_order_past_a_full_queue_and_a_close(feed, jobs):
    publisher, subscriber = feed
    with pytest.raises(CommTimeout, match="1 subscribers connected"):
        publisher.recv(timeout=0)
    for number in range(300):
        subscriber.send({"number": number, "tokens": torch.full((5,), number)})
    step(publisher, subscriber, model(1))
    subscriber.close()
    until(lambda: not publisher.subscribers())
    publisher.wait(timeout=0)
    for number in range(300):
        name, message = publisher.recv()
        assert (name, message["number"], message["tokens"][0]) == ("one", number, number)


def test_a_stream_gives_whole_arrays_by_dotted_names(jobs):
    publisher, tied = jobs.publisher(dtype="float16"), torch.randn(300, 200)
    subscriber = jobs.subscriber(publisher)
    assert list(subscriber.stream()) == [] and subscriber.version is None
    publisher.publish({"a": {"b.c": tied}, "l": [np.arange(3), np.ones(0)], "t": tied, "n": 4})
    stream = subscriber.stream(at_least=0)
    assert stream.version == subscriber.version == 0
    found = dict(stream)
    assert sorted(found) == ["a.b.c", "l.0", "l.1", "n", "t"] and found["n"] == 4
    assert torch.equal(found["a.b.c"], tied.half()) and found["t"] is found["a.b.c"]
    assert found["l.0"].tolist() == [0, 1, 2] and found["l.1"].dtype == np.float16
    publisher.wait()
    assert list(subscriber.stream()) == [] and subscriber.version == 0
    assert dict(subscriber.stream(at_least=0)).keys() == found.keys()
    publisher.publish(model(1))
    assert equal(dict(subscriber.stream()), model(1)) and subscriber.version == 1
    with pytest.raises(CommTimeout, match="version 2 or later"):
        subscriber.stream(at_least=2, timeout=0.05)


@pytest.mark.parametrize("ending", ["close", "another stream", "close the subscriber"])
def test_an_abandoned_stream_gives_no_more_and_is_no_version(jobs, ending):
    publisher = jobs.publisher()
    subscriber = jobs.subscriber(publisher)
    assert equal(dict(subscriber.stream(at_least=publisher.publish(model(0)))), model(0))
    stream = subscriber.stream(at_least=publisher.publish(model(1)))
    next(stream)
    until(lambda: subscriber._follower.goal.arrivals.is_over)
    if ending == "another stream":
        assert equal(dict(subscriber.stream(at_least=publisher.publish(model(2)))), model(2))
    else:
        (stream if ending == "close" else subscriber).close()
    with pytest.raises(UsageError, match=r"closed|another stream"):
        next(stream)
    assert subscriber.version == (2 if ending == "another stream" else None)


def large(version, count=24):
    return {f"w{n}": np.full(4 * MIB, version + n, np.uint8) for n in range(count)}


def test_a_stream_takes_bounded_memory_outlasts_versions_and_says_when_it_breaks_off(jobs):
    publisher, tree = jobs.publisher(), {"big": np.ones(40 * MIB, np.uint8)} | large(0)
    subscriber = jobs.subscriber(publisher)
    publisher.publish(tree)
    tracemalloc.start()
    try:
        for name, array in subscriber.stream(at_least=0):
            time.sleep(0.01)
            assert array[0] == array[-1] == tree[name][0]
        assert tracemalloc.get_traced_memory()[1] < (40 + 64) * MIB
    finally:
        tracemalloc.stop()
    stream = subscriber.stream(at_least=0)
    for version in range(1, 5):
        assert next(stream)[1][0] == max(version - 2, 0) + (version == 1)
        publisher.publish(large(version, 1))
    assert len(list(stream)) == 21
    publisher.publish(tree)
    next(subscriber.stream(at_least=5))  # which is dropped
    assert subscriber.version is None
    next(stream := subscriber.stream())
    publisher.close()
    with pytest.raises(PeerError, match="version 5 broke off"):
        list(stream)
    assert subscriber.version is None


def test_slow_servers_get_there_while_every_weight_changes_in_bounded_memory(jobs, monkeypatch):
    land, trees = pulling.Pull._land, [large(0, 3), large(100, 3)]
    size, outs = 12 * MIB, [blank(trees[0]) for _ in range(4)]
    monkeypatch.setattr(pulling.Pull, "_land", lambda pull: (time.sleep(0.05), land(pull)))
    tracemalloc.start()
    try:
        publisher = jobs.publisher()
        subscribers = [jobs.subscriber(publisher, out=out) for out in outs]

        def all_have_moved_on():
            tree = trees[0 if publisher._version is None else (publisher._version + 1) % 2]
            tree["w0"][0] = publisher._version or 0
            publisher.publish(tree)
            return all((each.update() or 0) > 20 for each in subscribers)

        until(all_have_moved_on, 60)
        sizes = {
            stat.traceback[0].filename.rpartition("/")[2]: stat.size
            for stat in tracemalloc.take_snapshot().statistics("filename")
        }
    finally:
        tracemalloc.stop()
    assert sizes["snapshots.py"] < 3 * size + MIB and sizes["staging.py"] < 4 * 2 * size + MIB
    for subscriber in subscribers:
        expected = large(100 * (subscriber.version % 2), 3)
        expected["w0"][0] = (subscriber.version - 1) % 256
        assert equal(subscriber.out, expected)


def test_a_wrong_secret_is_raised_by_update(jobs):
    publisher = jobs.publisher(secret="right")
    publisher.publish(model(0))
    with pytest.raises(commlib.ConfigError, match="another secret"):
        jobs.subscriber(publisher, out=blank(model(0)), secret="wrong").update(at_least=0)
    assert jobs.subscriber(publisher, out=blank(model(0)), secret="right").update(at_least=0) == 0


def test_bad_arguments_are_refused_and_change_nothing(feed, jobs):
    publisher, subscriber = feed
    comm, layer = jobs.comm(), torch.nn.Linear(2, 2)
    with_optimizer = [layer, torch.optim.SGD(layer.parameters())]
    for call, text in [
        (lambda: publisher.publish(model(1), version=0), "versions must rise"),
        (lambda: publisher.publish(model(1), version=1.0), "version must be"),
        (lambda: publisher.publish(model(1), version=2**70), "version must be"),
        (lambda: publisher.wait(-1), "negative"),
        (lambda: publisher.recv(timeout=-1), "timeout"),
        (lambda: jobs.publisher().wait(), "publish first"),
        (lambda: subscriber.update(at_least="1"), "at_least must be"),
        (subscriber.stream, "no out="),
        (lambda: weights.Publisher(comm, LOOPBACK, dtype="int8"), "floating dtype"),
        (lambda: weights.Subscriber(comm, "127.0.0.1:1", strict=1), "strict"),
        (lambda: weights.Subscriber(comm, "127.0.0.1:1", out=with_optimizer), "an optimizer"),
    ]:
        with pytest.raises(UsageError, match=text):
            call()
    for call, text in [
        (lambda: weights.Publisher(comm, publisher.address), "cannot listen"),
        (lambda: weights.Publisher(comm, LOOPBACK, timeot=3), "timeout"),
        (lambda: weights.Subscriber(comm, "nowhere"), "host:port"),
    ]:
        with pytest.raises(commlib.ConfigError, match=text):
            call()
    step(publisher, subscriber, model(1))
    publisher.close(), subscriber.close()
    for call in (subscriber.update, lambda: publisher.publish({}), lambda: subscriber.send(1)):
        with pytest.raises(UsageError, match="closed"):
            call()


def test_closing_the_communicators_ends_every_thread():
    before = set(threading.enumerate())
    with commlib.init("local") as one, commlib.init("local") as other:
        publisher = weights.Publisher(one, LOOPBACK)
        subscriber = weights.Subscriber(other, publisher.address, out=blank(model(0)))
        step(publisher, subscriber, model(0))
    until(lambda: set(threading.enumerate()) <= before)
