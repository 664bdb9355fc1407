import importlib.util
import os

import pytest


def need(module):
    """Skip the test where a package is missing, but fail it in CI."""
    if importlib.util.find_spec(module) is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"{module} is not installed")
