"""Finds the GGUF file that MODEL names, downloading or converting it only if it is not here already."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from hybrid import host
from hybrid.errors import HybridError, ModelError, UsageError
from hybrid.hub import names, ollama, store
from hybrid.hub.catalog import DEMO, local_models, remove, text_models, unfinished
from hybrid.hub.companions import find_mmproj, head_near, why_no_vision
from hybrid.hub.names import HubName
from hybrid.hub.ollama import defaults_of
from hybrid.modelfile.header import ModelFile, read_model
from hybrid.modelfile.mmproj import VisionWeights
from hybrid.models.registry import is_head_file
from hybrid.models.weights import Weights, load_weights, read_weights, with_head_file
from hybrid.settings import DRAFT_MODES, Settings

__all__ = ["DEMO", "defaults_of", "local_models", "remove", "unfinished", "why_no_vision"]  # re-exported
log = logging.getLogger(__name__)


def load(model: str, settings: Settings) -> tuple[Weights, VisionWeights | None]:
    """Resolves the model, and reads its header and that of its vision encoder, if it has one."""
    images = settings.images and settings.mmproj is None
    weights = load_weights(resolve(model, settings.offline, images, settings), settings.pooling)
    return with_draft_head(weights, settings), find_mmproj(weights.file, settings)


def with_draft_head(weights: Weights, settings: Settings, peeked: Path | None = None) -> Weights:
    """Adds an MTP head from a file of its own: the one that `draft` names, or the model's own.

    With `peeked`, the path of a model that was only peeked at, the head is not downloaded either.
    """
    if weights.head_file or weights.config.pooling:
        return weights
    if settings.draft not in DRAFT_MODES:
        draft, offline = settings.draft, settings.offline
        file = peek(draft, offline) if peeked else read_model(resolve(draft, offline))
        if not is_head_file(file):
            return weights
        if settings.draft_backend is not None or settings.draft_device is not None:
            raise UsageError("--draft-backend and --draft-device cannot apply to an MTP head")
        return with_head_file(weights, file)
    if settings.draft in ("auto", "mtp") and not weights.config.mtp:
        try:
            if path := head_near(peeked or weights.file.paths[0]):
                return with_head_file(weights, read_model(path))
        except HybridError as error:  # only a warning, since a head changes no output
            log.warning("an MTP draft head is not used: %s", error)
    return weights


def resolve(
    model: str, offline: bool = False, images: bool = False, settings: Settings | None = None
) -> Path:
    """Returns the model's GGUF file, downloaded and converted as needed. Of a split model, any one file.

    A download brings the MTP head along. With `images`, it or a conversion brings the vision encoder too.
    `settings` give an adapter's base, and a model that is too large to load with them is not downloaded.
    """
    location, base = where(model), settings.base if settings else None
    path = location if isinstance(location, Path) else store.on_disk(location)
    if path is None:
        from hybrid.hub import remote  # a model that is here does without the hub's library

        assert isinstance(location, HubName)
        remote.fetch_companions(path := remote.fetch(location, offline, not base, settings), images)
    if not path.is_dir() and not base:
        return path
    source = HubName(location.repo) if isinstance(location, HubName) else path.resolve()
    return store.converted(path, str(source), images, base_folder(path, base, offline, settings))


def base_of(path: Path, given: str | None) -> str | None:
    """Names the model that a LoRA adapter's folder is to be merged into, if it needs one."""
    if given and not (path / names.ADAPTER_CONFIG).exists():
        raise UsageError(f"--base is for a LoRA adapter's folder, and {path} has no {names.ADAPTER_CONFIG}")
    if given or not (path / names.ADAPTER_CONFIG).exists():
        return given and names.on_hub(given)
    from hybrid.convert.adapter import base_name

    return base_name(path)


def base_folder(path: Path, given: str | None, offline: bool, fit: Settings | None = None) -> Path | None:
    return safetensors_folder(base, offline, fit) if (base := base_of(path, given)) else None


def pull(model: str, offline: bool = False, images: bool = True, force: bool = False) -> Path:
    """Resolves the model, checks that it can be run, and sees that it is listed and has its companions."""
    from hybrid.hub import remote

    location = where(model := names.on_hub(model))
    held = store.on_disk(location) if isinstance(location, HubName) else None
    if not is_head_file(file := read_model(resolve(model, offline, images, None if force else Settings()))):
        read_weights(file)
        is_own_file = isinstance(location, Path) and location.is_file()
        if is_own_file and not any(each.path.samefile(file.paths[0]) for each in text_models()):
            store.add(file.paths[0])
    if held and not remote.forbids_downloads(offline):
        remote.fetch_companions(held, images)
    return file.paths[0]


def safetensors_folder(model: str, offline: bool = False, fit: Settings | None = None) -> Path:
    """Returns the folder of a safetensors model, downloaded if need be."""
    from hybrid.hub import remote

    location = where(model)
    if isinstance(location, HubName) and not location.file and not location.quant:
        held = (copy.folder for copy in store.copies(location.repo) if store.has_safetensors(copy))
        return next(held, None) or remote.fetch(location, offline, gguf=False, fit=fit)
    if isinstance(location, HubName) or not location.is_dir():
        raise UsageError(f"{model} is not a safetensors model; give its folder, or hf://org/repo")
    return location


def peek(model: str, offline: bool = False) -> ModelFile:
    """Reads a model's header without downloading or converting weights, so its tensors may hold zeros."""
    return peek_with_vision(model, Settings(offline=offline, images=False))[0]


def peek_with_vision(model: str, settings: Settings) -> tuple[ModelFile, VisionWeights | None]:
    """Reads only the headers of the model and of the vision encoder that `load` would find."""
    with peeking(model, settings) as (file, vision, _):
        return file, vision


def peek_weights(model: str, settings: Settings) -> tuple[Weights, VisionWeights | None]:
    """Gives what `load` would, a separate MTP head included, from the headers alone."""
    with peeking(model, settings, head=True) as (file, vision, path):
        return with_draft_head(read_weights(file, settings.pooling), settings, path), vision


@contextmanager
def peeking(
    model: str, settings: Settings, head: bool = False
) -> Iterator[tuple[ModelFile, VisionWeights | None, Path]]:
    """Gives the headers of a model and its vision encoder, and a path to the model, valid in the context."""
    location, images = where(model), settings.images and settings.mmproj is None
    path = location if isinstance(location, Path) else store.on_disk(location)
    if path and not path.is_dir() and not settings.base:
        yield (file := read_model(path)), find_mmproj(file, settings), path
        return
    from hybrid.convert import preview, preview_vision
    from hybrid.hub import remote

    with host.scratch_folder() as scratch:  # a mapping outlives its file's name
        if isinstance(location, HubName):
            path = path or remote.fetch_headers(location, settings.offline, Path(scratch), images, head)
        assert path
        name = Path(location.repo).name if isinstance(location, HubName) else None
        base = None
        if named := base_of(path, settings.base):
            base = peek_base(named, settings.offline, Path(scratch, "base"))
        file = preview(path, Path(scratch, "preview"), name, base=base) if path.is_dir() else read_model(path)
        if path.is_dir() and images:
            preview_vision(path, Path(scratch, "mmproj.gguf"), name, base=base)
        vision = find_mmproj(file, settings)
        label = Path(model.removeprefix("hf://"))
        if vision and settings.mmproj is None:
            vision = replace(vision, file=replace(vision.file, paths=(label,)))
        yield replace(file, paths=(label,) * len(file.paths)), vision, file.paths[0]


def peek_base(model: str, offline: bool, scratch: Path) -> Path:
    """Returns a safetensors model's folder if it is here, or else one with only its files' headers."""
    from hybrid.hub import remote

    if isinstance(name := where(model), HubName) and not any(
        map(store.has_safetensors, store.copies(name.repo))
    ):
        return remote.fetch_headers(name, offline, scratch, images=False, head=False, gguf=False)
    return safetensors_folder(model, offline)


def where(model: str) -> Path | HubName:
    """Reads MODEL as a GGUF file, a safetensors model's folder, or a name on the hub."""
    if model == "demo":
        return DEMO
    if model.startswith(ollama.SCHEME):
        return ollama.find(model)
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        return in_folder(path)
    if model and os.path.exists(path):
        is_shard = path.suffix == ".safetensors" and path.with_name("config.json").exists()
        return path.parent if is_shard else path
    if name := names.parse(model):
        return name
    raise names.not_found(model)


def in_folder(folder: Path) -> Path:
    try:
        files = [path.name for path in folder.iterdir()]
    except OSError as error:
        raise ModelError(f"{folder}: {error.strerror}") from None
    models = names.models_among(files)
    if names.is_safetensors(files) or ("config.json" in files and not models):
        return folder
    if len(models) > 1:
        raise UsageError(f"{folder} holds several models; name one of {', '.join(models)}")
    if not models:
        raise ModelError(f"{folder} is a folder with no GGUF model and no safetensors model")
    return folder / models[0]
