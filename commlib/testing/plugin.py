"""The pytest plug-in: `@pytest.mark.ranks(2)` and the `comm` fixture. See docs/testing.md."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import _pytest.python
import msgspec
import pytest
from _pytest.compat import is_async_function

import commlib
from commlib.start import launch, registry
from commlib.testing import outcomes, pool
from commlib.testing.collecting import Address, OnDemand, address_of
from commlib.testing.outcomes import Outcome
from commlib.testing.threads import run_ranks

_DEADLINE = 120.0
_POOLS = pytest.StashKey[dict[pool.Kind, pool.Pool]]()
_ON_DEMAND = pytest.StashKey[OnDemand]()
_CONTROL = pytest.StashKey[commlib.Communicator]()
_COMM = pytest.StashKey[commlib.Communicator]()
_OUTCOMES = pytest.StashKey[list[Outcome]]()
# Options that only the pytest which the user started should act on.
_QUIETED: dict[str, object] = {
    "xmlpath": None,
    "usepdb": False,
    "basetemp": None,
    "lf": False,
    "dist": "no",
}
_QUIETED |= {"maxfail": 0}


@dataclass(frozen=True)
class _World:
    backend: str
    size: int
    deadline: float
    options: dict[str, Any]
    env: dict[str, str]
    required: bool  # the user named this backend, so its absence is a failure

    def __str__(self) -> str:
        return f"{self.backend}-{self.size}"

    @property
    def pool_kind(self) -> pool.Kind:
        return self.size, frozenset(self.env.items())

    @property
    def threads(self) -> bool:
        try:
            return getattr(registry.installed()[self.backend].load(), "ranks_are_threads", False)
        except (ImportError, KeyError):  # init will say what is wrong
            return False


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("commlib")
    group.addoption(
        "--commlib-backend",
        action="append",
        metavar="NAME",
        help="run multi-rank tests on this backend only; may be repeated",
    )
    group.addoption("--commlib-serve", help="internal: act as one rank of a pool")
    parser.addini("commlib_backends", "the default for --commlib-backend", type="args")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*sizes, backends=None, deadline=120, env=None, **options): run on this many ranks, "
        "on each backend; options go to commlib.init",
    )
    config.stash[_POOLS] = {}
    if config.getoption("commlib_serve"):
        vars(config.option).update(_QUIETED, continue_on_collection_errors=True)
        config.stash[_ON_DEMAND] = OnDemand()
        config.pluginmanager.register(config.stash[_ON_DEMAND])
    for name in _named_backends(config):
        try:
            registry.check_name(name, "backend")
        except commlib.ConfigError as error:
            raise pytest.UsageError(str(error)) from None


def _named_backends(config: pytest.Config) -> list[str]:
    names = config.getoption("commlib_backend") or config.getini("commlib_backends")
    return [name.lower() for name in names]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is None:
        return
    options = dict(marker.kwargs)
    only, deadline = options.pop("backends", None), options.pop("deadline", _DEADLINE)
    if not marker.args or not all(type(size) is int and size > 0 for size in marker.args):
        pytest.fail(f"{metafunc.definition.nodeid}: ranks takes positive numbers", pytrace=False)
    env = options.pop("env", None) or {}
    if not isinstance(env, dict) or not all(type(text) is str for text in (*env, *env.values())):
        pytest.fail(f"{metafunc.definition.nodeid}: env takes a dict of strings", pytrace=False)
    options.setdefault("timeout", deadline / 2)  # commlib's own timeout says more than an alarm
    named = _named_backends(metafunc.config)
    worlds = [
        _World(backend, size, deadline, options, env, bool(named))
        for backend in named or sorted(registry.installed())
        if only is None or backend in ([only] if isinstance(only, str) else only)
        for size in marker.args
    ]
    if "_commlib_world" not in metafunc.fixturenames:
        metafunc.fixturenames.append("_commlib_world")
    metafunc.parametrize("_commlib_world", worlds, ids=str, indirect=True)


def _world_of(item: pytest.Item) -> _World | None:
    world = getattr(getattr(item, "callspec", None), "params", {}).get("_commlib_world")
    return world if isinstance(world, _World) else None


@pytest.fixture
def _commlib_world(request: pytest.FixtureRequest) -> Any:
    if not hasattr(request, "param"):
        pytest.fail("the comm fixture needs @pytest.mark.ranks(n) on the test", pytrace=False)
    world = request.param
    if world.env and (world.threads or not request.config.getoption("commlib_serve")):
        pytest.skip("env= needs processes that this plug-in starts")
    return world


class _OnePerThread:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        pytest.skip("where ranks are threads, only the test itself can use comm, not a fixture")


@pytest.fixture
def comm(request: pytest.FixtureRequest, _commlib_world: _World) -> Iterator[Any]:
    """A fresh communicator for this rank."""
    world = _commlib_world
    if world.threads:
        yield _OnePerThread()
        return
    try:
        opened = commlib.init(world.backend, **world.options)
    except commlib.BackendUnavailable as error:
        if world.required:
            raise
        pytest.skip(str(error))
    request.node.stash[_COMM] = opened
    yield opened
    opened.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    except BaseException as error:
        if _COMM in item.stash and not isinstance(error, pytest.skip.Exception):
            item.stash[_COMM].__exit__(type(error), error, error.__traceback__)  # frees the others
        raise


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    world, function = _world_of(pyfuncitem), pyfuncitem.obj
    # An async test is for a plug-in to run, with its one event loop, or else for pytest to fail.
    if world is None or not world.threads or is_async_function(inspect.unwrap(function)):
        return None
    names = inspect.signature(function).parameters
    arguments = {name: value for name, value in pyfuncitem.funcargs.items() if name in names}

    def call(opened: commlib.Communicator) -> Any:
        return function(**arguments | ({"comm": opened} if "comm" in arguments else {}))

    def on_threads(**_: Any) -> Any:
        options = {"deadline": world.deadline, "backend": world.backend, **world.options}
        return next((r for r in run_ranks(call, world.size, **options) if r is not None), None)

    pyfuncitem.obj = on_threads
    try:
        _pytest.python.pytest_pyfunc_call(pyfuncitem)  # which judges what the test returns
    finally:
        pyfuncitem.obj = function
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    world = _world_of(item)
    if world is None or world.threads:
        return None
    if item.config.getoption("commlib_serve"):
        item.stash[_OUTCOMES] = outcomes.run_here(item, nextitem, world.deadline)
        return True
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    start = time.monotonic()
    launched = launch.detect().world_size or _control(item.config).world_size
    if launched == world.size and launched > 1:
        results = _run_as_rank(item, nextitem, world)
    else:
        if launched > 1:
            results = {0: [Outcome("skipped", f"needs {world.size} ranks, not {launched}")]}
        else:
            results = _run_in_pool(item, nextitem, world)
        results[0] += outcomes.leave_scopes(item, nextitem)  # as running the test here would
    outcomes.log(item, results, time.monotonic() - start)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _control(config: pytest.Config) -> commlib.Communicator:
    if _CONTROL not in config.stash:
        config.stash[_CONTROL] = commlib.init("auto", device="cpu")
    return config.stash[_CONTROL]


def _run_as_rank(
    item: pytest.Item, next_item: pytest.Item | None, world: _World
) -> dict[int, list[Outcome]]:
    """Under `mpirun pytest`, every rank reports the outcome that they have together."""
    control = _control(item.config)
    control.barrier(timeout=math.inf)  # other tests take each rank its own time
    own = msgspec.json.encode(outcomes.run_here(item, next_item, world.deadline))
    everyone = control.all_gather(own, timeout=2 * world.deadline)
    return {r: msgspec.json.decode(text, type=list[Outcome]) for r, text in enumerate(everyone)}


def _next_in_pool(
    item: pytest.Item, next_item: pytest.Item | None, kind: pool.Kind
) -> Address | None:
    """Gives the pool's next test, so that a shared fixture is torn down by its last user."""
    items = item.session.items
    # A worker of pytest-xdist knows only one test ahead.
    coming = [next_item] if hasattr(item.config, "workerinput") else items[items.index(item) + 1 :]
    for later in filter(None, coming):
        if (world := _world_of(later)) and world.pool_kind == kind and not world.threads:
            return address_of(later)
    return None


def _run_in_pool(
    item: pytest.Item, next_item: pytest.Item | None, world: _World
) -> dict[int, list[Outcome]]:
    pools, kind = item.config.stash[_POOLS], world.pool_kind
    if kind not in pools:
        try:
            pools[kind] = pool.Pool(item.config, world.size, world.env)
        except commlib.BackendUnavailable as error:
            return {0: [Outcome("failed" if world.required else "skipped", str(error), str(error))]}
    after = _next_in_pool(item, next_item, kind)
    results = pools[kind].run(address_of(item), after, world.deadline)
    if not pools[kind].usable:
        pools.pop(kind).close()
    return results


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    folder = session.config.getoption("commlib_serve")
    if not folder:
        return None
    tests = session.config.stash[_ON_DEMAND]

    def run(item: pytest.Item | None, next_item: pytest.Item | None) -> list[Outcome]:
        if item is None or _world_of(item) is None:
            text = tests.why_missing()
            return [Outcome("failed", text, text)]
        stale = outcomes.leave_scopes(item, item)
        # Through the hook, around which other plug-ins apply marks such as filterwarnings.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=next_item)
        return item.stash[_OUTCOMES] + stale

    pool.serve(folder, tests.find, run)
    return True


def pytest_sessionfinish(session: pytest.Session) -> None:
    pools = session.config.stash[_POOLS].values()
    for each in pools:
        each.dismiss()  # so that they all end side by side
    for each in pools:
        each.close()
    if _CONTROL in session.config.stash:
        session.config.stash[_CONTROL].close()
