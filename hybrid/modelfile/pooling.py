"""Tells whether a model writes text, embeds it or ranks it."""

import re
from dataclasses import replace

import numpy as np

from hybrid.errors import ModelError
from hybrid.modelfile.header import ModelFile
from hybrid.modelfile.metadata import Keys
from hybrid.modelfile.tensors import Tensors

POOLING_TYPES = {"mean": 1, "last": 3, "rank": 4}  # 2 takes the first token
ANSWERS = ("yes", "no")  # a reranker's logits
NAME_KEYS = ("general.name", "general.basename", "general.base_model.0.name")
# Many files of these families have no `pooling_type`, and only their names tell.
NAMED = {"last": r"qwen3[-_. ]?embed", "rank": r"qwen3[-_. ]?rerank"}


def read_pooling(keys: Keys, file: ModelFile) -> str | None:
    kind, is_qwen3 = keys.size("pooling_type", 0, least=0), keys.architecture == "qwen3"
    if not kind:
        names = " ".join([file.paths[0].name, *(str(file.metadata.get(key)) for key in NAME_KEYS)]).lower()
        return next((pooling for pooling, name in NAMED.items() if is_qwen3 and re.search(name, names)), None)
    pooling = next((pooling for pooling, number in POOLING_TYPES.items() if number == kind), None)
    if pooling is None or (pooling == "rank" and not is_qwen3):
        raise ModelError(
            f"{keys.architecture}.pooling_type is {kind}; only mean (1) and last-token (3) pooling are "
            "implemented, and of rerankers (4) only Qwen3's"
        )
    if pooling == "rank":
        labels = keys.get("classifier.output_labels", ANSWERS)
        if not hasattr(labels, "__iter__") or tuple(labels) != ANSWERS:
            raise ModelError(f"{keys.architecture}.classifier.output_labels must be {' and '.join(ANSWERS)}")
    return pooling


def with_pooling(file: ModelFile, pooling: str) -> ModelFile:
    """Returns the file as if it declared this pooling."""
    key = f"{file.metadata.get('general.architecture')}.pooling_type"
    return replace(file, metadata={**file.metadata, key: POOLING_TYPES[pooling]})


def keep_answers(found: Tensors, file: ModelFile) -> None:
    """Makes a reranker's `output` its two rows for ANSWERS, which llama.cpp's converter stores apart."""
    if "cls.output" in found:
        found["output"] = found.pop("cls.output")
        return
    tokens = list(file.metadata.get("tokenizer.ggml.tokens", ()))
    if not all(answer in tokens for answer in ANSWERS):
        raise ModelError("this reranker has neither the tensor cls.output.weight nor the tokens yes and no")
    head = found.get("output", found["token_embd"])
    if head.shape[0] != len(tokens):
        raise ModelError(f"the tensor {head.name} has {head.shape[0]} rows for {len(tokens)} tokens")
    found["output"] = head.rows(np.array([tokens.index(answer) for answer in ANSWERS]))
