import functools
import importlib.util
import json
import os
import socket
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from tests.support.systems import WINE

ORACLE = Path(__file__).resolve().parents[2] / "shared" / "oracle"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if WINE:  # Wine 8 aborts in this function, and `shutil.copy2` can do without it
    vars(importlib.import_module("_winapi")).pop("CopyFile2", None)
    for option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"):  # and it refuses these
        vars(socket).pop(option, None)


def import_with(module, **environment):
    """Imports a module that reads its settings once, and leaves the environment of child processes alone."""
    with mock.patch.dict(os.environ, environment):
        importlib.import_module(module)


# BLAS's threads gain nothing on tiny models, and spin on the cores of the other workers.
import_with("numpy", OPENBLAS_NUM_THREADS="1")

from hybrid.hub import other_programs  # noqa: E402
from hybrid.runtime.devices import gpu_present  # noqa: E402
from tests.support import models, replies, scripted  # noqa: E402

# Triton chooses between compiler and interpreter when it is first imported, which transformers may do.
if importlib.util.find_spec("triton") and not gpu_present():
    import_with("triton", TRITON_INTERPRET="1")


@pytest.fixture(scope="session")
def oracle():
    """The folder of models with independent right answers. Only for tests that compare with those."""
    if not ORACLE.is_dir():
        pytest.skip("the oracle models are not beside this checkout")
    return ORACLE


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`models.build` without its folder argument. Each model is built once and shared: do not change it."""

    @functools.cache
    def build(kind, mtp, overrides):
        return models.build(tmp_path_factory.mktemp(kind), kind, mtp, **json.loads(overrides))

    return lambda kind="dense", mtp=False, **overrides: build(
        kind, mtp, json.dumps(overrides, sort_keys=True)
    )


@pytest.fixture(scope="session")
def dense_model(tiny_model):
    return tiny_model()


@pytest.fixture(scope="session")
def moe_model(tiny_model):
    return tiny_model("moe")


@pytest.fixture(scope="session")
def mtp_model(tiny_model):
    """A dense model with an MTP block."""
    return tiny_model(mtp=True)


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    """The path of a model that answers each key of `replies.CASES` with that case's raw text."""
    return scripted.build(tmp_path_factory.mktemp("scripted") / "scripted.gguf", replies.SCRIPTS)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the tests out of the user's own cache folder, and away from other programs' models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYBRID_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("LLAMA_CACHE", str(empty := tmp_path_factory.mktemp("no-models")))
        real_home, find = Path.home(), other_programs.lm_studio  # a test may set a home of its own
        patch.setattr(other_programs, "lm_studio", lambda: empty if Path.home() == real_home else find())
        yield
