"""Finds an MTP draft head that is in a file of its own, for speculative decoding."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from hybrid.errors import HybridError
from hybrid.hub import names, store
from hybrid.modelfile.header import read_model
from hybrid.models.weights import Weights, with_head_file

log = logging.getLogger(__name__)


def head_near(model: Path) -> Path | None:
    """Returns the `mtp-*.gguf` that is named after the model, beside it or at the top of its repository."""
    repo = store.repository_of(model)
    for top in (model.parent, *(store.folders(repo) if repo else ())):
        for folder in (top, top / "MTP"):
            with suppress(OSError):
                if found := names.choose_head(model.name, os.listdir(folder)):
                    return folder / found
    return None


def with_nearby_head(weights: Weights, model: Path) -> Weights:
    """Adds the head that came with the model. A faulty one gets a warning, since it changes no output."""
    try:
        if path := head_near(model):
            return with_head_file(weights, read_model(path))
    except HybridError as error:
        log.warning("an MTP draft head is not used: %s", error)
    return weights
