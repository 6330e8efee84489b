"""From any spelling of MODEL to a GGUF file on this machine."""

from pathlib import Path

from hybrid.errors import NotFoundError

DEMO = Path(__file__).parents[1] / "demo.gguf"


def resolve(model: str, offline: bool = False) -> Path:
    path = DEMO if model == "demo" else Path(model).expanduser()
    if not path.exists():
        raise NotFoundError(f"no such file: {path}")
    return path
