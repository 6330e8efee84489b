from pathlib import Path

import pytest
from hypothesis import settings

ORACLE = Path(__file__).resolve().parents[2] / "shared" / "oracle"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
