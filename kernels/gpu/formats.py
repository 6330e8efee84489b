"""Repacks a file's weights, losing nothing, into one layout that `unpack.half` reads for every type.

A row is cut into units of 32 columns. A quantised row is a run of 32-bit words:

    | low bits: `low` words a unit | high bits: `high` words a unit | small scales | float16 scales |

Column `16h + 4b + i` of a unit lies in byte `b` of a word. With `s = 4h + i`, a plane of 4 or 8 bits keeps
it in word `s % bits` at bit `bits * (s // bits)`; one of 1 or 2 bits, in word `s * bits // 8` at bit
`s * bits % 8`. So a shift and a mask yield four codes at once, and a thread's inputs are contiguous.

A float row is `[8, units, 4]`: the same four columns to a thread, and a warp's loads contiguous.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import gguf
import numpy as np
import torch

from hybrid.kernels.gpu.device import Device, blocks
from hybrid.kernels.tensor import Tensor, Type

UNIT = 32
SLAB = 1 << 24  # weights repacked at a time
TILE_ROWS = 64  # rows are padded to this, so that no load needs a mask
SECTOR_WORDS = 8


@dataclass(frozen=True)
class Format:
    """weight = scale * (code - zero) - minimum. `scales` says how those two are stored:

    unit      a float16 scale a unit
    unit_min  a float16 scale and minimum a unit
    pair      a float16 pair for 8 units, times a scale byte and a minimum byte a unit
    halves    a float16 scale for 8 units, times a signed byte for each half of a unit
    nibbles   a float16 pair for 8 units, times a scale nibble and a minimum nibble for each half
    f32, f16, bf16: no scales, only floats
    """

    scales: str
    low: int
    high: int = 0
    zero: int = 0
    lookup: bool = False  # the code is an index into IQ4's table

    @property
    def floats(self) -> bool:
        return self.low > 8

    @property
    def dtype(self) -> torch.dtype:
        return {"f32": torch.float32, "f16": torch.float16, "bf16": torch.int16}.get(self.scales, torch.int32)

    def stride(self, columns: int) -> int:
        """A row's elements."""
        units = blocks(columns, UNIT)
        if self.floats:
            return units * UNIT
        scales = {"unit": blocks(units, 2), "unit_min": units}.get(self.scales, units // 2 + units // 8)
        return blocks(units * (self.low + self.high) + scales, SECTOR_WORDS) * SECTOR_WORDS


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
    Type.IQ4_NL: Format("unit", 4, zero=128, lookup=True),
    Type.IQ4_XS: Format("halves", 4, zero=128, lookup=True),
}
CONVERTED = Type.F16  # what any other type becomes


@dataclass(frozen=True)
class Part:
    """Rows of one format. Experts follow one another, `rows` each."""

    format: Format
    rows: int
    columns: int
    data: torch.Tensor  # [padded rows, stride]


def format_of(tensor: Tensor) -> Format:
    return FORMATS.get(tensor.type, FORMATS[CONVERTED])


def packed_bytes(tensor: Tensor) -> int:
    form = format_of(tensor)
    return int(np.prod(tensor.shape[:-1])) * form.stride(tensor.shape[-1]) * form.dtype.itemsize


def allocate(device: Device, tensors: Sequence[Tensor]) -> list[tuple[Part, list[Tensor]]]:
    """Allocates an empty part for each run of tensors that share a format: a part is one launch."""
    parts = []
    for form, group in groupby(tensors, format_of):
        run = list(group)
        *experts, _, columns = run[0].shape
        rows = sum(tensor.shape[-2] for tensor in run)
        padded = int(np.prod(experts)) * rows + -rows % device.tile(TILE_ROWS, rows)
        data = device.zeros(padded, form.stride(columns), dtype=form.dtype)
        parts.append((Part(form, rows, columns, data), run))
    return parts


def fill(device: Device, part: Part, tensors: Sequence[Tensor]) -> None:
    """Repacks on the device, which is far quicker at it than the host."""
    out, step, at = part.data.view(torch.uint8), max(1, SLAB // part.columns), 0
    for tensor in tensors:
        rows = tensor.data.reshape(-1, tensor.data.shape[-1])
        for start in range(0, len(rows), step):
            kind, slab = tensor.type, rows[start : start + step]
            if kind not in FORMATS:
                floats = Tensor(tensor.name, kind, slab).floats()
                kind, slab = CONVERTED, floats.astype(np.float16).view(np.uint8)
            packed = repack(device.upload(slab), kind)
            out[at : at + len(slab), : packed.shape[1]] = packed
            at += len(slab)
        tensor.release()


def repack(rows: torch.Tensor, kind: Type) -> torch.Tensor:
    """Converts a file's bytes to our layout, both [rows, bytes]."""
    form, count, size = FORMATS[kind], len(rows), gguf.GGML_QUANT_SIZES[kind][1]
    if form.floats:
        rows = torch.nn.functional.pad(rows, (0, -rows.shape[1] % (UNIT * size)))
        return rows.reshape(count, -1, 8, 4 * size).transpose(1, 2).reshape(count, -1)
    codes, *scales = split_blocks(rows.reshape(-1, size), kind)
    planes = [plane(codes & (1 << form.low) - 1, form.low)]
    if form.high:
        planes.append(plane(codes >> form.low, form.high))
    return torch.cat([each.reshape(count, -1) for each in (*planes, *scales)], dim=1)


def plane(codes: torch.Tensor, bits: int) -> torch.Tensor:
    slots = codes.reshape(-1, 2, 4, 4).transpose(2, 3).reshape(-1, 8, 4)  # [unit, s, b]
    fields = slots.reshape(-1, 8 // bits, bits, 4)
    if bits < 4:
        fields = slots.reshape(-1, bits, 8 // bits, 4).transpose(1, 2)
    words = fields[:, 0].clone()
    for index in range(1, 8 // bits):
        words |= fields[:, index] << bits * index
    return words


def fields(data: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Unpacks GGUF's bit fields: `run` bytes give their lowest fields, then their next fields, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(data), -1)


def split_blocks(b: torch.Tensor, kind: Type) -> tuple[torch.Tensor, ...]:
    """[blocks, bytes] as unsigned codes in column order, then the bytes of each plane of scales."""
    negate_minimum = torch.tensor([0, 0, 0, 0x80], dtype=torch.uint8, device=b.device)
    match kind:
        case Type.Q8_0:
            return b[:, 2:] ^ 0x80, b[:, :2]
        case Type.Q4_0 | Type.IQ4_NL:
            return fields(b[:, 2:], 4, 16), b[:, :2]
        case Type.Q4_1:
            return fields(b[:, 4:], 4, 16), b[:, :4] ^ negate_minimum
        case Type.Q5_0:
            return fields(b[:, 6:], 4, 16) | fields(b[:, 2:6], 1, 1) << 4, b[:, :2]
        case Type.Q5_1:
            return fields(b[:, 8:], 4, 16) | fields(b[:, 4:8], 1, 1) << 4, b[:, :4] ^ negate_minimum
        case Type.Q2_K:
            return fields(b[:, 16:80], 2, 32), b[:, :16], b[:, 80:]
        case Type.Q3_K:
            scales = (fields(b[:, 96:104], 4, 8) | fields(b[:, 104:108], 2, 4) << 4) - 32
            return fields(b[:, 32:96], 2, 32) | fields(b[:, :32], 1, 32) << 2, scales, b[:, 108:].repeat(1, 2)
        case Type.Q4_K | Type.Q5_K:
            codes = fields(b[:, -128:], 4, 32)
            if kind == Type.Q5_K:
                codes |= fields(b[:, 16:48], 1, 32) << 4
            first = b[:, 4:12].reshape(-1, 2, 4)  # [scale or minimum, unit]
            last = fields(b[:, 12:16], 4, 4).reshape(-1, 2, 4) | first >> 6 << 4
            return codes, torch.cat([first & 63, last], dim=2).transpose(1, 2), b[:, :4]
        case Type.Q6_K:
            codes = fields(b[:, :128], 4, 64) | fields(b[:, 128:192], 2, 32) << 4
            return codes, b[:, 192:208], b[:, 208:].repeat(1, 2)
        case Type.IQ4_XS:
            scales = (fields(b[:, 4:8], 4, 1) | fields(b[:, 2:4], 2, 1) << 4) - 32
            return fields(b[:, 8:], 4, 16), torch.stack([scales, scales], dim=2), b[:, :2].repeat(1, 2)
    raise ValueError(f"{kind.name} has no packed format")
