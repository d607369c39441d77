"""Collects a test file in a pooled rank only when a test in it is asked for.

Collecting a file imports it, and with it frameworks that this rank's tests may never need.
"""

from __future__ import annotations

import pytest

Address = tuple[str, str]  # a test's file, and its name there


def address_of(item: pytest.Item) -> Address:
    """Names a test alike in every process. A node id may not, as pytest-xdist adds to it."""
    inside = [node.name for node in item.listchain() if not isinstance(node, pytest.Directory)]
    return str(item.path), "::".join(inside[2:])  # past the session and the file


class OnDemand:
    """A plug-in under which pytest's own collection walks the folders, but opens no file."""

    def __init__(self) -> None:
        self._unopened: dict[str, list[pytest.File]] = {}
        self._walking = True
        self._items: dict[Address, pytest.Item] = {}
        self._errors: dict[str, str] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        session.perform_collect([argument.partition("::")[0] for argument in session.config.args])
        self._walking = False
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        if not (self._walking and isinstance(collector, pytest.File)):
            return None
        self._unopened.setdefault(str(collector.path), []).append(collector)
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._errors[report.nodeid] = report.longreprtext

    def find(self, address: Address) -> pytest.Item | None:
        """Gives the test, after collecting its file if that has not been done."""
        for file in self._unopened.pop(address[0], []):
            session, config = file.session, file.config
            items = list(session.genitems(file))
            # On a copy, as plug-ins may add marks but the user's pytest has chosen what runs.
            config.hook.pytest_collection_modifyitems(
                session=session, config=config, items=items.copy()
            )
            session.items += items
            self._items |= {address_of(item): item for item in items}
        return self._items.get(address)

    def why_missing(self) -> str:
        """Explains why `find` gave nothing."""
        question = "this rank did not collect the test; do its parameters differ between runs?"
        return "\n\n".join([question, *self._errors.values()])
