import os

import pytest

pytest_plugins = ["pytester"]


def pytest_collection_modifyitems(items):
    if {"PMI_RANK", "OMPI_COMM_WORLD_RANK", "TORCHELASTIC_RUN_ID"} & set(os.environ):
        for item in items:
            if item.get_closest_marker("job"):
                item.add_marker(pytest.mark.skip(reason="launchers cannot be nested"))
