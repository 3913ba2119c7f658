from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    """A call that is left to stock equals stock, so unless a test expects that, it must fail."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.filterwarnings("error:pagedkv"))
