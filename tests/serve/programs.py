"""Finds the system programs that some tests drive."""

import os
import shutil

import pytest


def program(*names):
    """The path of the first that is installed. Without one the test skips, except in CI."""
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{names[0]} is not installed")
