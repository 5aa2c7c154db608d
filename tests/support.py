"""What tests of every kind share."""

import os

import pytest


def unavailable(reason):
    """Skips the test, except in CI, where everything is installed and a skip would hide a broken set-up."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
