"""Finds models that Ollama has pulled. Its store is only read."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hybrid.errors import HybridError, ModelError, NotFoundError

SCHEME = "ollama://"
DEFAULT_PATH = ("registry.ollama.ai", "library")
MODEL_LAYER = "application/vnd.ollama.image.model"
PROJECTOR_LAYER = "application/vnd.ollama.image.projector"


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(os.path.expanduser(chosen))]
    return [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models"), Path("/var/lib/ollama")]


def manifests() -> Iterator[tuple[str, Path]]:
    """Yields each model's shortest name and its manifest, STORE/manifests/HOST/NAMESPACE/MODEL/TAG."""
    for store in stores():
        with suppress(OSError):  # a service's store may be closed to this user
            for path in sorted(store.glob("manifests/*/*/*/*")):
                yield shortest("/".join(path.parts[-4:-1]) + f":{path.name}"), path


def shortest(name: str) -> str:
    for part in DEFAULT_PATH:
        name = name.removeprefix(f"{part}/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def blob(manifest: Path, kind: str = MODEL_LAYER) -> Path:
    try:
        layers = json.loads(manifest.read_bytes())["layers"]
        digests = [layer["digest"] for layer in layers if layer["mediaType"] == kind]
        if len(digests) != 1 or not re.fullmatch(r"sha256[:-]\w+", digests[0]):
            raise ModelError(f"Ollama's manifest {manifest} does not name one GGUF file")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ModelError(f"Ollama's manifest {manifest} cannot be read: {error}") from None
    path = manifest.parents[4] / "blobs" / str(digests[0]).replace(":", "-")
    if not os.path.isfile(path):
        raise NotFoundError(f"Ollama's file {path} is missing; pull the model again with Ollama")
    return path


def find(model: str) -> Path:
    name = shortest(model.removeprefix(SCHEME))
    for each, manifest in manifests():
        if each.lower() == name.lower():
            return blob(manifest)
    held = ", ".join(each for each, _ in manifests()) or "none"
    places = ", ".join(map(str, stores()))
    raise NotFoundError(
        f"{name} is not in Ollama's store ({places}); run `ollama pull {name}`; it has: {held}"
    )


def projectors(model: Path) -> list[Path]:
    """Lists the mmproj files that manifests name together with this blob."""
    found = []
    for _, manifest in manifests() if model.name.startswith("sha256-") else ():
        with suppress(HybridError):
            if blob(manifest).name == model.name:
                found.append(blob(manifest, PROJECTOR_LAYER))
    return found


def models() -> Iterator[tuple[str, Path]]:
    for name, manifest in manifests():
        with suppress(HybridError):
            yield SCHEME + name, blob(manifest)
