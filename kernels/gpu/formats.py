"""Describes the one layout in which a GPU holds every type of weight. Sizing a model here needs no torch.

A row is cut into units of 32 columns. A quantised row is a run of 32-bit words:

    | low bits: `low` words a unit | high bits: `high` words a unit | small scales | float16 scales |

Column `16h + 4b + i` of a unit lies in byte `b` of a word. With `s = 4h + i`, a plane of 4 or 8 bits keeps
it in word `s % bits` at bit `bits * (s // bits)`; one of 1 or 2 bits, in word `s * bits // 8` at bit
`s * bits % 8`. So a shift and a mask yield four codes at once, and a thread's inputs are contiguous.
Indexes into a table lie in word `i` at bit `16h + 4b`, which is how the byte permute instruction takes them.

A float row holds its units in turn, each half in the order of `unpack.column`.
"""

import math
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gguf import quants

from hybrid.kernels.tensor import Tensor, Type

if TYPE_CHECKING:
    import torch

UNIT = 32
TILE_ROWS = 64  # rows are padded to this, so that no load needs a mask
SECTOR_WORDS = 8
PAGE = 1024  # positions in a page of a KV cache
MAX_ROWS = 512  # in a step
SCORES = 1 << 23  # of blocks, that a sparse attention layer holds at a time


@dataclass(frozen=True)
class Format:
    """weight = factor * scale * (step * code - zero) - minimum. `scales` says how those two are stored:

    unit      a float16 scale for `block_units` units
    unit_min  a float16 scale and minimum a unit
    wide      a bfloat16 scale for each half of a unit
    pair      a float16 pair for 8 units, times a scale byte and a minimum byte a unit
    halves    a float16 scale for 8 units, times a signed byte for each half of a unit
    nibbles   a float16 pair for 8 units, times a scale nibble and a minimum nibble for each half
    f32, f16, bf16: no scales, only floats
    """

    scales: str
    low: int
    high: int = 0
    zero: int = 0
    table: bytes | None = None  # 16 codes, of which a row holds indexes
    factor: float = 1.0
    step: int = 1
    block_units: int = 1

    @property
    def floats(self) -> bool:
        return self.low > 8

    @property
    def bits(self) -> int:
        """The width of a code."""
        return 8 if self.table else self.low + self.high

    @property
    def scaled_by_half(self) -> bool:
        return self.scales in ("wide", "halves", "nibbles")

    @property
    def has_minimum(self) -> bool:
        return self.scales in ("unit_min", "pair", "nibbles")

    @property
    def table_words(self) -> tuple[int, ...]:
        return struct.unpack("<4i", self.table or bytes(16))

    @property
    def element_bytes(self) -> int:
        return self.low // 8 if self.floats else 4

    def stride(self, columns: int) -> int:
        """A row's elements."""
        units = math.ceil(columns / UNIT)
        if self.floats:
            return units * UNIT
        own = {"unit": math.ceil(units / self.block_units / 2), "unit_min": units, "wide": units}
        words = units * (self.low + self.high) + own.get(self.scales, units // 2 + units // 8)
        return math.ceil(words / SECTOR_WORDS) * SECTOR_WORDS


def indexed(scales: str, values: tuple[int, ...], factor: float = 1.0) -> Format:
    return Format(scales, 4, zero=128, table=bytes(value + 128 for value in values), factor=factor)


def signed(levels: tuple[int, ...]) -> tuple[int, ...]:
    """Makes the table whose index is a level, plus 8 if the weight is negative."""
    padded = levels + (0,) * (8 - len(levels))
    return padded + tuple(-level for level in padded)


IQ1 = indexed("halves", (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0), 1 / 8)  # -1, 0 or 1, ± 1/8
IQ2 = indexed("halves", signed(quants.IQ2_XXS.grid_map), 1 / 8)
FORMATS = {
    Type.F32: Format("f32", 32),
    Type.F16: Format("f16", 16),
    Type.BF16: Format("bf16", 16),
    Type.Q8_0: Format("unit", 8, zero=128),
    Type.Q4_0: Format("unit", 4, zero=8),
    Type.Q5_0: Format("unit", 4, 1, zero=16),
    Type.Q4_1: Format("unit_min", 4),
    Type.Q5_1: Format("unit_min", 4, 1),
    Type.Q2_K: Format("nibbles", 2),
    Type.Q3_K: Format("halves", 2, 1, zero=4),
    Type.Q4_K: Format("pair", 4),
    Type.Q5_K: Format("pair", 4, 1),
    Type.Q6_K: Format("halves", 4, 2, zero=32),
    Type.IQ4_NL: indexed("unit", quants.IQ4_NL.kvalues),
    Type.IQ4_XS: indexed("halves", quants.IQ4_NL.kvalues),
    Type.IQ3_S: indexed("halves", signed(quants.IQ3_S.grid_map)),
    Type.IQ3_XXS: indexed("halves", signed(quants.IQ3_XXS.grid_map), 1 / 4),
    **dict.fromkeys([Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S], IQ2),
    **dict.fromkeys([Type.IQ1_S, Type.IQ1_M], IQ1),
    **dict.fromkeys([Type.TQ1_0, Type.TQ2_0], Format("unit", 2, zero=1, block_units=8)),
    Type.Q1_0: Format("unit", 1, zero=1, step=2, block_units=4),
    Type.Q2_0: Format("unit", 2, zero=1, block_units=2),
    **dict.fromkeys([Type.PQ2_0, Type.PTQ1_0], Format("unit", 2, zero=1, block_units=4)),
    **dict.fromkeys([Type.MXFP4, Type.NVFP4], indexed("wide", quants.MXFP4.kvalues)),
}
CONVERTED = Type.F16  # what any other type becomes


@dataclass(frozen=True)
class Part:
    """Rows of one format. Experts follow one another, `rows` each."""

    format: Format
    rows: int
    columns: int
    data: "torch.Tensor"  # [padded rows, stride]
    scale: "torch.Tensor | None"  # [padded rows], if any of its tensors has one


def format_of(tensor: Tensor) -> Format:
    return FORMATS.get(tensor.type, FORMATS[CONVERTED])


def packed_bytes(tensor: Tensor) -> int:
    form = format_of(tensor)
    row = form.stride(tensor.shape[-1]) * form.element_bytes + (0 if tensor.scale is None else 4)
    return math.prod(tensor.shape[:-1]) * row
