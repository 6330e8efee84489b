"""Finds the system packages that some tests need. Without one a test skips, except in CI."""

import os
import shutil

import pytest


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is not installed")
    return present


def program(*names):
    """The path of the first that is installed."""
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    return need(next(filter(None, (shutil.which(name, path=path) for name in names)), None), names[0])
