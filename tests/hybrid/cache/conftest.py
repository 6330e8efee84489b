import pytest

from hybrid.models.weights import load_weights
from tests.support.cache import Rig


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test has a disk cache of its own."""
    monkeypatch.setenv("HYBRID_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "prompts"


@pytest.fixture(scope="session")
def model_path(tiny_model):
    """A hybrid with a draft head and a vocabulary of bytes."""
    return tiny_model(mtp=True, max_position_embeddings=16384).path


@pytest.fixture(scope="session")
def weights(model_path):
    return load_weights(model_path)


@pytest.fixture
def rig(weights):
    """Opens runners with their caches, as separate processes would."""
    opened = []

    def start(weights=weights, **options):
        opened.append(Rig(weights, **options))
        return opened[-1]

    yield start
    for each in opened:
        each.close()
