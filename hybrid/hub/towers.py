"""Finds the vision tower that goes with a model: inside its file, or in a matching mmproj nearby."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hybrid.errors import HybridError, ModelError
from hybrid.hub import names, ollama, store
from hybrid.modelfile.config import SEEING
from hybrid.modelfile.header import ModelFile, read_gguf, read_model
from hybrid.modelfile.tower import TowerWeights, has_tower, is_foreign, read_tower
from hybrid.settings import Settings

log = logging.getLogger(__name__)

SIZE_LABEL = re.compile(r"(?<![a-z\d.])\d+(?:\.\d+)?b(?![a-z\d])", re.IGNORECASE)  # 4B, but not A3B
# The 2B and the 35B-A3B have one hidden size, and differ in their towers' widths.
OTHER_MODELS_TOWER = {("qwen35", 2048, 1152), ("qwen35moe", 2048, 1024)}


def find_tower(model: ModelFile, settings: Settings) -> TowerWeights | None:
    """Reads the header of the model's tower, if it has one. Only one that `--mmproj` names can raise."""
    if settings.mmproj is not None:
        tower = read_tower(read_model(Path(os.path.expanduser(settings.mmproj))))
        if problem := mismatch(tower, model):
            raise ModelError(f"{settings.mmproj} does not go with {model.paths[0].name}: {problem}")
        return tower
    if not settings.images or not can_see(model):
        return None
    found = [
        tower
        for tower in candidates(model)
        if not mismatch(tower, model) and not is_for_another_size(tower, model)
    ]
    return max(found, key=lambda tower: likeness(tower, model), default=None)


def why_no_tower(model: ModelFile, settings: Settings) -> str:
    """Says why `find_tower` found none, and what to do about it."""
    if not settings.images:
        return "images are turned off by --no-images"
    if not can_see(model):
        return "this model reads only text: its architecture has no vision tower"
    if repo := store.repository_of(model.paths[0]):
        return (
            f"no vision tower (mmproj) came with this model; `hybrid pull` with the model's name fetches "
            f"that of {repo}, or name a file with --mmproj"
        )
    return f"no matching vision tower (mmproj) is beside {model.paths[0].name}; name one with --mmproj"


def can_see(model: ModelFile) -> bool:
    return str(model.metadata.get("general.architecture")) in SEEING


def candidates(model: ModelFile) -> Iterator[TowerWeights]:
    """Yields the usable towers in and near the model's file. A damaged one gets a warning."""
    for path in [None] * has_tower(model) + nearby(model.paths[0]):
        try:
            file = read_gguf(path) if path else model
            if not is_foreign(file):
                yield read_tower(file)
        except HybridError as error:
            log.warning("a vision tower is not used: %s", str(error))  # the error holds the file open


def nearby(model: Path) -> list[Path]:
    """Lists the mmproj files beside the model, at the top of its repository, and in its Ollama manifest."""
    repo, found = store.repository_of(model), ollama.projectors(model)
    for folder in (model.parent, model.resolve().parent, *(store.folders(repo) if repo else ())):
        with suppress(OSError):
            found += (folder / file for file in names.towers_among(os.listdir(folder)))
    return list({path.resolve(): path for path in found}.values())


def mismatch(tower: TowerWeights, model: ModelFile) -> str | None:
    architecture = str(model.metadata.get("general.architecture"))
    hidden = str(model.metadata.get(f"{architecture}.embedding_length"))
    if not can_see(model):
        return f"only the architectures {' and '.join(SEEING)} take images"
    if str(tower.config.output) != hidden:
        return f"its embeddings are {tower.config.output} wide, and the model's are {hidden:.20}"
    return None


def is_for_another_size(tower: TowerWeights, model: ModelFile) -> bool:
    """Says whether a tower that fits the model belongs to another size of Qwen3.5."""
    ours, theirs = size_labels(model), size_labels(tower.file)
    shape = (model.metadata["general.architecture"], tower.config.output, tower.config.width)
    return tower.file is not model and (
        shape in OTHER_MODELS_TOWER or bool(ours and theirs and not ours & theirs)
    )


def size_labels(file: ModelFile) -> set[str]:
    """Lists the sizes, such as 4b, in a file's name and its `general.name`."""
    return set(SIZE_LABEL.findall(f"{file.paths[0].name} {file.metadata.get('general.name')}".lower()))


def likeness(tower: TowerWeights, model: ModelFile) -> tuple[int, ...]:
    """Ranks the model's own tower first, then one with its `general.name`, then by the files' names."""
    same_name = str(tower.file.metadata.get("general.name", "")) == str(model.metadata.get("general.name"))
    return tower.file is model, same_name, *names.tower_rank(tower.file.paths[0].name, model.paths[0].name)
