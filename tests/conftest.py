import importlib.util
from pathlib import Path

import pytest
from hypothesis import settings

from hybrid.runtime.devices import card_present

ORACLE = Path(__file__).resolve().parents[2] / "shared" / "oracle"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Triton chooses between compiler and interpreter when it is first imported, which transformers may do.
if importlib.util.find_spec("triton") and not card_present():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        importlib.import_module("triton")


@pytest.fixture(scope="session")
def oracle():
    """The folder of models with independent right answers."""
    if not ORACLE.is_dir():
        pytest.skip("the oracle models are not beside this checkout")
    return ORACLE


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the tests out of the user's own cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYBRID_HOME", str(tmp_path_factory.mktemp("home")))
        yield
