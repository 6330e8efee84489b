"""Finds models that Ollama has pulled, and the defaults that they carry. Its store is only read.

STORE/manifests-v2/HOST/NAMESPACE/MODEL/TAG    a manifest, or a list with one for each of Ollama's runners
STORE/manifests/HOST/NAMESPACE/MODEL/TAG       a manifest of older releases
STORE/blobs/sha256-DIGEST                      the layers that manifests name
"""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hybrid.errors import HybridError, ModelError, NotFoundError

log = logging.getLogger(__name__)

SCHEME = "ollama://"
DEFAULT_PATH = ("ollama.com", "registry.ollama.ai", "library")
LAYER = "application/vnd.ollama.image."
# Each parameter that we follow, with the flag that it sets and that flag's type.
PARAMETERS: dict[str, tuple[str, type]] = {
    **{name: (name, float) for name in ("temperature", "top_p", "min_p")},
    **{name: (name, float) for name in ("repeat_penalty", "presence_penalty", "frequency_penalty")},
    **{name: (name, int) for name in ("top_k", "repeat_last_n", "seed")},
    "num_predict": ("max_tokens", int),
    "num_ctx": ("context_length", int),
    "num_thread": ("threads", int),
    "stop": ("stop", list),
}
# Values with which a parameter asks for nothing.
UNSET = {"num_predict": (-1, -2), "seed": (-1,), "typical_p": (1,), "tfs_z": (1,)}
UNSET |= dict.fromkeys(("num_ctx", "num_thread", "mirostat"), (0,))


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(os.path.expanduser(chosen))]
    return [Path.home() / ".ollama/models", Path("/usr/share/ollama/.ollama/models"), Path("/var/lib/ollama")]


def manifests() -> dict[str, Path]:
    """Maps each model's shortest name to its manifest. As in Ollama, the newer layout comes first."""
    found: dict[str, Path] = {}
    for store in stores():
        for layout in ("manifests-v2", "manifests"):
            with suppress(OSError):  # a service's store may be closed to this user
                for path in sorted(store.glob(f"{layout}/*/*/*/*")):
                    found.setdefault(shortest("/".join(path.parts[-4:-1]) + f":{path.name}"), path)
    return found


def shortest(name: str) -> str:
    for part in DEFAULT_PATH:
        name = name.removeprefix(f"{part}/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


@contextmanager
def reading(manifest: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"Ollama's manifest {manifest} cannot be read: {error}") from None


def blob_path(manifest: Path, digest: str) -> Path:
    if not re.fullmatch(r"sha256[:-]\w+", digest):
        raise ModelError(f"Ollama's manifest {manifest} does not name one GGUF file for each layer")
    return manifest.parents[4] / "blobs" / digest.replace(":", "-")


def layers(manifest: Path, kind: str) -> list[Path]:
    """Lists the blobs of one kind. Of a list of manifests, the first pulled one with a GGUF file counts."""
    with reading(manifest):
        document = json.loads(manifest.read_bytes())
        for entry in document.get("manifests") or [document]:
            if "digest" in entry and "layers" not in entry:
                if not (path := blob_path(manifest, entry["digest"])).exists():
                    continue
                entry = json.loads(path.read_bytes())
            if any(layer["mediaType"] == LAYER + "model" for layer in entry["layers"]):
                wanted = (layer for layer in entry["layers"] if layer["mediaType"] == LAYER + kind)
                return [blob_path(manifest, layer["digest"]) for layer in wanted]
    return []


def blob(manifest: Path, kind: str = "model") -> Path:
    if len(paths := layers(manifest, kind)) != 1:
        raise ModelError(f"Ollama's manifest {manifest} does not name one GGUF file")
    if not os.path.isfile(paths[0]):
        raise NotFoundError(f"Ollama's file {paths[0]} is missing; pull the model again with Ollama")
    return paths[0]


def manifest_of(model: str) -> Path:
    name, held = shortest(model.removeprefix(SCHEME)), manifests()
    for each, manifest in held.items():
        if each.lower() == name.lower():
            return manifest
    places = ", ".join(map(str, stores()))
    raise NotFoundError(
        f"{name} is not in Ollama's store ({places}); run `ollama pull {name}`; "
        f"it has: {', '.join(held) or 'none'}"
    )


def find(model: str) -> Path:
    if adapters := layers(manifest := manifest_of(model), "adapter"):
        raise ModelError(
            f"{model} has a LoRA adapter (ADAPTER {adapters[0].name}), which is not implemented; "
            "merge it into the weights first"
        )
    return blob(manifest)


def defaults_of(model: str) -> dict[str, Any]:
    """Returns an `ollama://` model's system prompt, example messages and parameters; of any other, nothing.

    The keys are `hybrid run`'s flags as argparse names them: `system`, `max_tokens`, `stop` (a list),
    fields of `Sampling`, the settings `context_length` and `threads`, and `examples`. Any other parameter
    gets a warning.
    """
    if not model.startswith(SCHEME):
        return {}
    defaults: dict[str, Any] = {}
    with reading(manifest := manifest_of(model)):
        for path in layers(manifest, "system"):
            defaults["system"] = path.read_text("utf-8")
        for path in layers(manifest, "params"):
            for name, value in json.loads(path.read_bytes()).items():
                defaults |= as_flag(model, name, value)
        for path in layers(manifest, "messages"):
            messages = json.loads(path.read_bytes())
            defaults["examples"] = [{"role": each["role"], "content": each["content"]} for each in messages]
    return defaults


def as_flag(model: str, name: str, value: Any) -> dict[str, Any]:
    if value is None or value in UNSET.get(name, ()):
        return {}
    if name not in PARAMETERS:
        log.warning("%s sets the parameter %.40r to %.40r, which has no effect here", model, name, value)
        return {}
    flag, kind = PARAMETERS[name]
    if kind is list and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return {flag: value}
    if kind is not list and type(value) in (int, float) and abs(value) < 1 << 63 and kind(value) == value:
        return {flag: kind(value)}
    raise ModelError(f"{model} sets the parameter {name} to {value!r:.40}, which is not a valid value")


def projectors(model: Path) -> list[Path]:
    """Lists the mmproj files that manifests name together with this blob."""
    found = []
    for manifest in manifests().values() if model.name.startswith("sha256-") else ():
        with suppress(HybridError):
            if blob(manifest).name == model.name:
                found.append(blob(manifest, "projector"))
    return found


def models() -> Iterator[tuple[str, Path]]:
    for name, manifest in manifests().items():
        with suppress(HybridError):
            yield SCHEME + name, blob(manifest)
