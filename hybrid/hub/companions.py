"""Finds what goes with a model, in its file or nearby: its vision encoder (mmproj) and its MTP draft head."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hybrid.errors import HybridError, ModelError
from hybrid.hub import names, ollama, store
from hybrid.modelfile.header import ModelFile, read_gguf, read_model
from hybrid.modelfile.mmproj import VisionWeights, has_vision, is_foreign, read_mmproj
from hybrid.models.registry import MULTIMODAL
from hybrid.settings import Settings

log = logging.getLogger(__name__)

SIZE_LABEL = re.compile(r"(?<![a-z\d.])\d+(?:\.\d+)?b(?![a-z\d])", re.IGNORECASE)  # 4B, but not A3B
# The 2B and the 35B-A3B have one hidden size, and differ in their vision encoders' widths.
OTHER_MODELS_VISION = {("qwen35", 2048, 1152), ("qwen35moe", 2048, 1024)}


def find_mmproj(model: ModelFile, settings: Settings) -> VisionWeights | None:
    """Reads the header of the model's vision encoder, if any. Only a faulty `--mmproj` file raises."""
    if settings.mmproj is not None:
        vision = read_mmproj(read_model(Path(os.path.expanduser(settings.mmproj))))
        if problem := mismatch(vision, model):
            raise ModelError(f"{settings.mmproj} does not go with {model.paths[0].name}: {problem}")
        return vision
    if not settings.images or not takes_images(model):
        return None
    found = (v for v in candidates(model) if not mismatch(v, model) and not is_for_another_size(v, model))
    return max(found, key=lambda vision: match_rank(vision, model), default=None)


def why_no_vision(model: ModelFile, settings: Settings) -> str:
    """Says why `find_mmproj` found none, and what to do about it."""
    if not settings.images:
        return "images are turned off by --no-images"
    if not takes_images(model):
        return "this model reads only text: its architecture has no vision encoder"
    if repo := store.repository_of(model.paths[0]):
        return (
            f"no vision encoder (mmproj) came with this model; `hybrid pull` with the model's name fetches "
            f"that of {repo}, or name a file with --mmproj"
        )
    return f"no matching vision encoder (mmproj) is beside {model.paths[0].name}; name one with --mmproj"


def takes_images(model: ModelFile) -> bool:
    return str(model.metadata.get("general.architecture")) in MULTIMODAL


def candidates(model: ModelFile) -> Iterator[VisionWeights]:
    """Yields the usable vision encoders in and near the model's file. A damaged one gets a warning."""
    for path in [None] * has_vision(model) + nearby(model.paths[0]):
        try:
            file = read_gguf(path) if path else model
            if not is_foreign(file):
                yield read_mmproj(file)
        except HybridError as error:
            log.warning("a vision encoder is not used: %s", str(error))  # the error holds the file open


def nearby_folders(model: Path) -> list[Path]:
    repo = store.repository_of(model)
    return [model.parent, model.resolve().parent, *(store.folders(repo) if repo else ())]


def nearby(model: Path) -> list[Path]:
    """Lists the mmproj files beside the model, at the top of its repository, and in its Ollama manifest."""
    found = ollama.projectors(model)
    for folder in nearby_folders(model):
        with suppress(OSError):
            found += (folder / file for file in names.mmprojs_among(os.listdir(folder)))
    return list({path.resolve(): path for path in found}.values())


def head_near(model: Path) -> Path | None:
    """Returns the `mtp-*.gguf` that is named after the model, beside it or at the top of its repository."""
    for folder in (each for top in nearby_folders(model) for each in (top, top / "MTP")):
        with suppress(OSError):
            if found := names.choose_head(model.name, os.listdir(folder)):
                return folder / found
    return None


def mismatch(vision: VisionWeights, model: ModelFile) -> str | None:
    architecture = str(model.metadata.get("general.architecture"))
    hidden = str(model.metadata.get(f"{architecture}.embedding_length"))
    if not takes_images(model):
        return f"only the architectures {' and '.join(MULTIMODAL)} take images"
    if str(vision.config.output) != hidden:
        return f"its embeddings are {vision.config.output} wide, and the model's are {hidden:.20}"
    return None


def is_for_another_size(vision: VisionWeights, model: ModelFile) -> bool:
    """Says whether a vision encoder that fits the model belongs to another size of Qwen3.5."""
    ours, theirs = size_labels(model), size_labels(vision.file)
    shape = (model.metadata["general.architecture"], vision.config.output, vision.config.width)
    return vision.file is not model and (
        shape in OTHER_MODELS_VISION or bool(ours and theirs and not ours & theirs)
    )


def size_labels(file: ModelFile) -> set[str]:
    """Lists the sizes, such as 4b, in a file's name and its `general.name`."""
    return set(SIZE_LABEL.findall(f"{file.paths[0].name} {file.metadata.get('general.name')}".lower()))


def match_rank(vision: VisionWeights, model: ModelFile) -> tuple[int, ...]:
    """Ranks an encoder inside the model first, then one with its `general.name`, then by file name."""
    same_name = str(vision.file.metadata.get("general.name", "")) == str(model.metadata.get("general.name"))
    return vision.file is model, same_name, *names.vision_rank(vision.file.paths[0].name, model.paths[0].name)
