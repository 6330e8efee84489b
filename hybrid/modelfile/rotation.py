"""Reads the `prism.hadamard.*` keys, which say that some matrices have a rotation folded into them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hybrid.errors import ModelError
from hybrid.kernels.tensor import Floats, Rotation
from hybrid.modelfile.header import printable
from hybrid.modelfile.metadata import ROTATION_PREFIX, Keys, shown
from hybrid.modelfile.strings import Strings
from hybrid.modelfile.tensors import Tensors

MAX_BLOCK = 4096  # the kernels rely on it
TABLE = "token_embd"


def mark_rotated(found: Tensors, metadata: Mapping[str, Any], key_heads: int, value_heads: int) -> list[str]:
    """Gives each rotated tensor in `found` its `rotation`. Returns the listed names that are not there."""
    if not any(key.startswith(f"{ROTATION_PREFIX}.") for key in metadata):
        return []
    keys = Keys(metadata, ROTATION_PREFIX)
    keys.choice("transform", "normalized-sylvester-walsh-hadamard")
    keys.choice("axis", "input-last-dimension")
    if (block := keys.size("block_size", most=MAX_BLOCK)).bit_count() != 1:
        raise ModelError(f"{ROTATION_PREFIX}.block_size is {block}; it must be a power of two")
    signs, names = read_signs(keys), rotated_names(keys, tied="output" not in found)
    regrouped = keys.size("gdn_v_grouped", 0, least=0, most=1) and key_heads
    keys.refuse_unread()

    rotations: dict[tuple[int, tuple[int, int]], Rotation] = {}  # matrices that share one run together
    for name in filter(found.__contains__, names):
        width = found[name].shape[-1]
        if width % block or (signs is not None and width not in signs):
            raise ModelError(
                f"the tensor {printable(found[name].name)} is rotated, but {ROTATION_PREFIX}.block_size or "
                f"sign_widths does not suit its {width} columns"
            )
        grid = (value_heads // key_heads, key_heads) if regrouped and name.endswith(".ssm_out") else (1, 1)
        rotation = Rotation(block, signs[width] if signs else np.ones(width, np.float32), grid)
        found[name] = replace(found[name], rotation=rotations.setdefault((width, grid), rotation))
    return [name for name in names if name not in found]


def read_signs(keys: Keys) -> dict[int, Floats] | None:
    """Returns the signs for each width of input, or None if all are 1."""
    if keys.choice("sign_mode", "explicit", "identity") == "identity":
        return None
    widths, values = keys.integers("sign_widths"), keys.integers("sign_values")
    if (
        min(widths) < 1
        or len(set(widths)) < len(widths)
        or sum(widths) != len(values)
        or set(values) - {1, -1}
    ):
        raise ModelError(
            f"{ROTATION_PREFIX}.sign_values must hold 1 or -1 for each column of its sign_widths"
        )
    return dict(zip(widths, np.split(np.array(values, np.float32), np.cumsum(widths)[:-1]), strict=True))


def rotated_names(keys: Keys, tied: bool) -> list[str]:
    """Lists the rotated tensors. The embedding table is stored as a rotated output head would be."""

    def listed(key: str) -> list[str]:
        if not isinstance(names := keys.get(key, []), Strings | list) or any(
            type(n) is not str for n in names
        ):
            raise ModelError(f"{ROTATION_PREFIX}.{key} is {shown(names)}; it must list tensors' names")
        return [name.removesuffix(".weight") for name in names]

    matrices, tables = listed("weight_names"), listed("inverse_weight_names")
    if not matrices or any(name.endswith((TABLE, "embed_tokens")) for name in matrices):
        raise ModelError(f"{ROTATION_PREFIX}.weight_names must list matrices, and no embedding table")
    if set(tables) - {TABLE}:
        raise ModelError(f"{ROTATION_PREFIX}.inverse_weight_names may list only {TABLE}.weight")
    version, head_is_table = keys.size("version", most=2), tied and bool(tables)
    if (version == 2) != head_is_table or keys.size("tied_output", 0, least=0, most=1) != head_is_table:
        raise ModelError(
            f"{ROTATION_PREFIX}.version must be 2, with tied_output, exactly when a rotated {TABLE}.weight "
            "is the output head too"
        )
    return matrices + tables
