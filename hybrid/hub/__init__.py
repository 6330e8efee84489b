"""Finds the GGUF file that MODEL names, downloading or converting it only if it is not here already."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from hybrid.errors import HybridError, ModelError, NetworkError, NotFoundError, UsageError
from hybrid.hub import names, ollama, store
from hybrid.hub.catalog import DEMO, available_locally, local_models, remove, unfinished
from hybrid.hub.names import Name
from hybrid.hub.ollama import defaults_of
from hybrid.hub.towers import can_see, find_tower, why_no_tower
from hybrid.modelfile.header import ModelFile, read_gguf, read_model
from hybrid.modelfile.tower import TowerWeights
from hybrid.modelfile.weights import Weights, load_weights
from hybrid.settings import Settings

__all__ = [
    "DEMO",
    "defaults_of",
    "load",
    "local_models",
    "peek",
    "peek_with_tower",
    "pull",
    "remove",
    "resolve",
    "safetensors_folder",
    "unfinished",
    "why_no_tower",
]

log = logging.getLogger(__name__)


def load(model: str, settings: Settings) -> tuple[Weights, TowerWeights | None]:
    """Resolves the model, and reads its header and that of its vision tower, if it has one."""
    weights = load_weights(resolve(model, settings.offline, settings.images and settings.mmproj is None))
    return weights, find_tower(weights.file, settings)


def resolve(model: str, offline: bool = False, images: bool = False) -> Path:
    """Returns the model's GGUF file, downloaded and converted as needed. Of a split model, any one file.

    With `images`, a download or a conversion brings the vision tower along.
    """
    place = where(model)
    path = place if isinstance(place, Path) else on_disk(place)
    if path is None:
        assert isinstance(place, Name)
        path = fetch(place, offline)
        if images:
            fetch_tower(place.repo, path)
    if not path.is_dir():
        return path
    return store.converted(path, str(Name(place.repo) if isinstance(place, Name) else path.resolve()), images)


def pull(model: str, offline: bool = False, images: bool = True) -> Path:
    """Resolves the model, and checks that its file can be run. One that is here gets the tower it lacks."""
    place = where(model := names.on_hub(model))
    held = on_disk(place) if isinstance(place, Name) else None
    path = load_weights(resolve(model, offline, images)).file.paths[0]
    if held and isinstance(place, Name) and images and not forbids_downloads(offline):
        fetch_tower(place.repo, held)
    return path


def safetensors_folder(model: str, offline: bool = False) -> Path:
    """Returns the folder of a safetensors model, downloaded if need be."""
    place = where(model)
    if isinstance(place, Name) and not place.file and not place.quant:
        held = (folder for folder in store.folders(place.repo) if store.has_safetensors(folder))
        return next(held, None) or fetch(place, offline, gguf=False)
    if isinstance(place, Name) or not place.is_dir():
        raise UsageError(f"{model} is not a safetensors model; give its folder, or hf://org/repo")
    return place


def peek(model: str, offline: bool = False) -> ModelFile:
    """Reads a model's header without downloading or converting weights, so its tensors may hold zeros."""
    return peek_with_tower(model, Settings(offline=offline, images=False))[0]


def peek_with_tower(model: str, settings: Settings) -> tuple[ModelFile, TowerWeights | None]:
    """Does as `peek`, for the model and for the tower that `load` would find."""
    place, images = where(model), settings.images and settings.mmproj is None
    path = place if isinstance(place, Path) else on_disk(place)
    if path and not path.is_dir():
        return (file := read_model(path)), find_tower(file, settings)
    from hybrid.convert import preview, preview_tower

    with tempfile.TemporaryDirectory() as scratch:  # a mapping outlives its file's name
        if isinstance(place, Name):
            path = path or fetch_headers(place, settings.offline, Path(scratch), images)
        assert path
        name = Path(place.repo).name if isinstance(place, Name) else None
        file = preview(path, Path(scratch, "preview"), name) if path.is_dir() else read_model(path)
        if path.is_dir() and images:
            preview_tower(path, Path(scratch, "mmproj.gguf"), name)
        tower = find_tower(file, settings)
    label = Path(model.removeprefix("hf://"))
    if tower and settings.mmproj is None:
        tower = replace(tower, file=replace(tower.file, paths=(label,)))
    return replace(file, paths=(label,) * len(file.paths)), tower


def where(model: str) -> Path | Name:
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
    if any(file.endswith(".safetensors") for file in files) or ("config.json" in files and not models):
        return folder
    if len(models) > 1:
        raise UsageError(f"{folder} holds several models; name one of {', '.join(models)}")
    if not models:
        raise ModelError(f"{folder} is a folder with no GGUF model and no safetensors model")
    return folder / models[0]


def on_disk(name: Name) -> Path | None:
    for folder in store.folders(name.repo):
        if path := store.whole_gguf(name, folder):
            return path
        if not name.file and not name.quant and store.has_safetensors(folder):
            return folder
    return None


def forbids_downloads(offline: bool) -> str | None:
    """Names what forbids downloads, if anything does."""
    from huggingface_hub.constants import HF_HUB_OFFLINE

    return "--offline" if offline else "HF_HUB_OFFLINE" if HF_HUB_OFFLINE else None


@contextmanager
def online(name: Name, offline: bool) -> Iterator[None]:
    """Guards a download: refuses it when offline, and names the local models when it fails."""
    try:
        if cause := forbids_downloads(offline):
            raise NetworkError(f"{name} is not on this machine, and {cause} forbids downloading it")
        yield
    except NetworkError as error:
        raise NetworkError(f"{error}; {available_locally()}") from None


def wanted(name: Name, gguf: bool) -> list[str]:
    """Lists the files to download: a GGUF model's if there is one, or else a safetensors model's."""
    from hybrid.hub import download

    files = [] if name.file else download.list_files(name.repo)
    chosen = names.choose(name, files) if gguf else []
    if not chosen and not name.quant:
        chosen = names.safetensors_files(files)
    if not chosen and not gguf:
        raise NotFoundError(f"{name.repo} has no safetensors model")
    if not chosen:
        raise names.no_match(name, files)
    return chosen


def fetch(name: Name, offline: bool, gguf: bool = True) -> Path:
    from hybrid.hub import download

    folder = store.own_folder(name.repo)
    with online(name, offline):
        files = wanted(name, gguf)
        if "config.json" in files:
            check_supported(name)
        for file in files:
            download.fetch(name.repo, file, folder / file)
    return folder if "config.json" in files else folder / files[0]


def fetch_tower(repo: str, model: Path) -> None:
    """Downloads the repository's mmproj, if the GGUF model lacks one. A failure leaves it fit for text."""
    from hybrid.hub import download

    if model.is_dir() or not lacks_tower(model):
        return
    try:
        folder = next(folder for folder in store.folders(repo) if model.is_relative_to(folder))
        if file := names.choose_tower(model.relative_to(folder).as_posix(), download.list_files(repo)):
            download.fetch(repo, file, store.own_folder(repo) / file)
    except HybridError as error:
        log.warning("the vision tower was not downloaded, and `hybrid pull` tries again: %s", error)


def lacks_tower(model: Path) -> bool:
    with suppress(HybridError):  # loading reports a damaged model
        file = read_model(model)
        return can_see(file) and not find_tower(file, Settings())
    return False


def check_supported(name: Name) -> None:
    """Refuses a safetensors model that we cannot convert, before its weights are downloaded."""
    from hybrid.convert import check_config
    from hybrid.hub import download

    with tempfile.TemporaryDirectory() as scratch:
        download.fetch(name.repo, "config.json", Path(scratch, "config.json"))
        check_config(Path(scratch), str(name))


def fetch_headers(name: Name, offline: bool, folder: Path, images: bool) -> Path:
    from hybrid.hub import download

    with online(name, offline):
        files = wanted(name, gguf=True)
        for file in files:
            download.fetch_start(name.repo, file, folder / file, has_header)
        first = folder / files[0]
        may_see = images and "config.json" not in files and lacks_tower(first)
        if may_see and (tower := names.choose_tower(files[0], download.list_files(name.repo))):
            download.fetch_start(name.repo, tower, first.with_name(Path(tower).name), has_header)
    return folder if "config.json" in files else folder / files[0]


def has_header(path: Path) -> bool:
    """Says whether the whole header has arrived, in a file that is zeros after the part downloaded."""
    if path.suffix == ".safetensors":
        with path.open("rb") as stream:
            stream.seek(min(7 + int.from_bytes(stream.read(8), "little"), path.stat().st_size))
            return stream.read(1) != b"\0"
    try:
        return bool(read_gguf(path))
    except ModelError:
        return False
