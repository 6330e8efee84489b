"""Reads a model's keys with their kinds checked, and refuses those that ask for other mathematics."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hybrid.errors import ModelError
from hybrid.modelfile.header import printable
from hybrid.modelfile.strings import Strings

log = logging.getLogger(__name__)

ROTATION_PREFIX = "prism.hadamard"
MAX_SIZE = 1 << 24
FLOAT32 = np.finfo(np.float32)

# Keys that change nothing for text, or only qualify one that is read or refused.
HARMLESS = re.compile(
    r"vision[._].*|.*_token_id|vocab_size|normalize_embeddings|feed_forward_length|full_attention_interval"
    r"|attention\.layer_norm_epsilon"
    r"|(rope\.)?mrope_\w+|rope\.(dimension_sections|section_order)"
    r"|rope\.scaling\.(original_context_length|finetuned|yarn_beta_\w+)"
)
# Keys that are accepted only with one of these values. Any other is accepted when it is zero.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "rope.scaling.type": ("none", "default", "linear"),
    "rope.scaling.factor": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scale_linear": (0, 1),
    "attention.causal": (True,),
    "expert_gating_func": (0, 1),  # unset, or softmax
    "expert_weights_norm": (True,),
    "norm_top_k_prob": (True,),
    "expert_weights_scale": (0, 1),
    "expert_shared_count": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
    "hidden_activation": ("silu", "swiglu"),
}
MATHEMATICS = re.compile(
    r"^(attention|rope|ssm|expert|moe|decision|classifier|adapters|hyper_connection|ple)"
    r"|scal|clamp|clip|capping|norm|resid|loop|activation|hadamard|rotat|pooling|layout|layer|block|length"
)


def shown(value: Any) -> str:
    if isinstance(value, Strings | list):
        return f"a list of {len(value)}"
    return f"{value.tolist() if isinstance(value, np.ndarray) else value!r:.60}"


class Keys:
    """Reads the metadata under the architecture's prefix, and remembers which keys were read."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.metadata, self.architecture = metadata, architecture
        self.read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        if value is None:
            raise ModelError(f"the key {self.architecture}.{key} is missing")
        return value

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        """Reads an integer within bounds. A list by layer is accepted if its non-zero entries are equal."""
        value = self.get(key, default)
        if isinstance(value, np.ndarray) and len(sizes := set(value.tolist()) - {0}) == 1:
            value = sizes.pop()
        if not isinstance(value, int) or not least <= value <= most:
            raise ModelError(f"{self.architecture}.{key} is {shown(value)}; it must be {least} to {most}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not float(FLOAT32.tiny) < value < float(FLOAT32.max):
            raise ModelError(f"{self.architecture}.{key} is {shown(value)}; it must be a positive number")
        return float(value)

    def integers(self, key: str, count: int | None = None, optional: bool = False) -> tuple[int, ...]:
        """Reads a list of integers, of `count` entries if that is given."""
        value = self.get(key, () if optional else None)
        is_list = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
        if optional and isinstance(value, tuple | np.ndarray) and not len(value):
            return ()
        if not is_list or not len(value) or count not in (None, len(value)):
            raise ModelError(
                f"{self.architecture}.{key} is {shown(value)}; it must list {count or 'some'} integers"
            )
        return tuple(value.tolist())

    def choice(self, key: str, *implemented: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str) or value not in implemented:
            raise ModelError(
                f"{self.architecture}.{key} is {shown(value)}; only {' or '.join(implemented)} is implemented"
            )
        return value

    def only(self, key: str, size: int) -> None:
        if (value := self.size(key, size)) != size:
            raise ModelError(
                f"{self.architecture}.{key} is {value}; only {size} is implemented for this model"
            )

    def is_idle(self, key: str, value: Any) -> bool:
        scaling = self.metadata.get(f"{self.architecture}.rope.scaling.type")
        if key == "rope.scaling.factor" and str(scaling) == "none":
            return True
        is_neutral = isinstance(value, int | float | str) and value in NEUTRAL.get(key, (0,))
        return is_neutral or bool(HARMLESS.fullmatch(key))

    def refuse_the_rest(self) -> None:
        """Refuses any unread key that would change the mathematics, and warns of unknown ones."""
        # Rotated weights are announced under a vendor's prefix, and we know only one vendor's keys.
        foreign = (name for name in self.metadata if not name.startswith(f"{ROTATION_PREFIX}."))
        refused = [name for name in foreign if "hadamard" in name.split(".")]
        for name, value in self.metadata.items():
            key = name.removeprefix(f"{self.architecture}.")
            if key == name or key in self.read or self.is_idle(key, value):
                continue
            if MATHEMATICS.search(key):
                refused.append(name)
            else:
                log.warning("the key %s is unknown, and has no effect here", printable(name))
        self.refuse(refused)

    def refuse_unread(self) -> None:
        """Refuses every key under the prefix that was not read."""
        prefix = f"{self.architecture}."
        self.refuse([n for n in self.metadata if n.startswith(prefix) and n[len(prefix) :] not in self.read])

    def refuse(self, refused: list[str]) -> None:
        if refused:
            names = ", ".join(f"{printable(name)} = {shown(self.metadata[name])}" for name in refused[:4])
            raise ModelError(f"not implemented, and ignoring it would change the output: {names}")
