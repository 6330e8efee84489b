"""Repacks a file's weights on the device, losing nothing, into the layout that `formats.py` draws."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from gguf import quants
from numpy.typing import NDArray

from hybrid.kernels.gpu.device import Device
from hybrid.kernels.gpu.formats import CONVERTED, FORMATS, TILE_ROWS, UNIT, Part, format_of
from hybrid.kernels.tensor import Tensor, Type

SLAB = 1 << 24  # weights repacked at a time
FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.int16}


def allocate(device: Device, tensors: Sequence[Tensor]) -> list[tuple[Part, list[Tensor]]]:
    """Allocates an empty part for each run of tensors that share a format: a part is one launch."""
    parts = []
    for form, group in groupby(tensors, format_of):
        run = list(group)
        *experts, _, columns = run[0].shape
        rows = sum(tensor.shape[-2] for tensor in run)
        padded = int(np.prod(experts)) * rows + -rows % device.tile(TILE_ROWS, rows)
        data = device.zeros(padded, form.stride(columns), dtype=FLOAT_TYPES.get(form.scales, torch.int32))
        scale = device.zeros(padded) if any(tensor.scale is not None for tensor in run) else None
        parts.append((Part(form, rows, columns, data, scale), run))
    return parts


def fill(device: Device, part: Part, tensors: Sequence[Tensor]) -> None:
    """Repacks on the device, which is far quicker at it than the host."""
    out, step, at = part.data.view(torch.uint8), max(1, SLAB // part.columns), 0
    for tensor in tensors:
        rows = tensor.data.reshape(-1, tensor.data.shape[-1])
        if part.scale is not None:
            scales = np.ones(1, np.float32) if tensor.scale is None else tensor.scale
            part.scale[at : at + len(rows)] = device.upload(scales.repeat(len(rows) // len(scales)))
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
    form, count, size = FORMATS[kind], len(rows), kind.block_bytes
    if form.floats:
        rows = torch.nn.functional.pad(rows, (0, -rows.shape[1] % (UNIT * size)))
        return rows.reshape(-1, 2, 2, 4, size).permute(0, 2, 3, 1, 4).reshape(count, -1)
    codes, *scales = split_blocks(rows.reshape(-1, size), kind)
    planes = [index_plane(codes) if form.table else plane(codes & (1 << form.low) - 1, form.low)]
    if form.high:
        planes.append(plane(codes >> form.low, form.high))
    return torch.cat([each.reshape(count, -1) for each in (*planes, *scales)], dim=1)


def plane(codes: torch.Tensor, bits: int) -> torch.Tensor:
    by_shift = codes.reshape(-1, 2, 4, 4).transpose(2, 3).reshape(-1, 8, 4)  # [unit, s, b]
    fields = by_shift.reshape(-1, 8 // bits, bits, 4)
    if bits < 4:
        fields = by_shift.reshape(-1, bits, 8 // bits, 4).transpose(1, 2)
    words = fields[:, 0].clone()
    for index in range(1, 8 // bits):
        words |= fields[:, index] << bits * index
    return words


def index_plane(indexes: torch.Tensor) -> torch.Tensor:
    nibbles = indexes.reshape(-1, 2, 4, 4).permute(0, 3, 1, 2)  # [unit, i, h, b]
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def fields(data: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Unpacks GGUF's bit fields: `run` bytes give their lowest fields, then their next fields, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(data), -1)


def trits(data: torch.Tensor) -> torch.Tensor:
    """Unpacks base-three digits. Runs of 8, 4 and 1 thirteenths of the bytes hold 5, 5 and 4 in each byte."""
    powers = torch.tensor([1, 3, 9, 27, 81], dtype=torch.uint8, device=data.device)[:, None]
    runs = torch.split(data[:, None], [n * data.shape[1] // 13 for n in (8, 4, 1)], dim=2)
    shifted = [(run * powers[:digits]).flatten(1) for run, digits in zip(runs, (5, 5, 4), strict=True)]
    return (torch.cat(shifted, dim=1).short() * 3 >> 8).byte()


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
        case Type.Q1_0 | Type.Q2_0 | Type.PQ2_0:
            return fields(b[:, 2:], FORMATS[kind].low, 1), b[:, :2]
        case Type.TQ1_0 | Type.PTQ1_0:
            return trits(b[:, :-2]), b[:, -2:]
        case Type.TQ2_0:
            return fields(b[:, :64], 2, 32), b[:, 64:]
        case Type.MXFP4:
            values = quants.MXFP4.e8m0_to_fp32_half(np.arange(256, dtype=np.uint8))
            return fields(b[:, 1:], 4, 16), as_bfloat16(values, b[:, :1].repeat(1, 2))
        case Type.NVFP4:
            values = quants.NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8))
            return fields(b[:, 4:], 4, 8), as_bfloat16(values, b[:, :4])
    return split_grid_blocks(b, kind)


def look_up(table: NDArray[Any], indexes: torch.Tensor) -> torch.Tensor:
    """Takes a row of a table of bytes for each index: [blocks, indexes * the row's bytes]."""
    return torch.tensor(table, dtype=torch.uint8, device=indexes.device)[indexes.int()].flatten(1)


def as_bfloat16(values: NDArray[Any], indexes: torch.Tensor) -> torch.Tensor:
    return look_up(values.astype(np.float32).view(np.uint8).reshape(-1, 4)[:, 2:], indexes)


def bit_fields(data: torch.Tensor, size: int, *starts: int, bits: int) -> torch.Tensor:
    """Reads little-endian integers of `size` bytes, and from each the fields at `starts`."""
    shifts = torch.tensor(starts, device=data.device)
    numbers = data.reshape(len(data), -1, size).long() << 8 * torch.arange(size, device=data.device)
    return (numbers.sum(2, keepdim=True) >> shifts & (1 << bits) - 1).flatten(1)


def split_grid_blocks(b: torch.Tensor, kind: Type) -> tuple[torch.Tensor, ...]:
    """Splits the IQ1 to IQ3 types, which hold points of a grid, a sign bit a weight, and odd scales.

    In IQ1 that bit is the sign of the 1/8 that is added to the point.
    """
    sign_bytes, scale = np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8), b[:, :2]
    match kind:
        case Type.IQ2_XXS | Type.IQ3_XXS:
            units = b[:, 2:66].reshape(-1, 8, 8)
            points, rest = (units[..., :4], units[..., 4:]) if kind == Type.IQ2_XXS else (units, b[:, 66:])
            signs = look_up(sign_bytes, bit_fields(rest, 4, 0, 7, 14, 21, bits=7))
            small = bit_fields(rest, 4, 28, 28, bits=4)
        case Type.IQ2_XS:
            points, small = bit_fields(b[:, 2:66], 2, 0, bits=9), fields(b[:, 66:], 4, 1)
            signs = look_up(sign_bytes, bit_fields(b[:, 2:66], 2, 9, bits=7))
        case Type.IQ2_S:
            points = b[:, 2:34] | fields(b[:, 66:74], 2, 1).int() << 8
            signs, small = b[:, 34:66], fields(b[:, 74:], 4, 1)
        case Type.IQ3_S:
            points = b[:, 2:66] | fields(b[:, 66:74], 1, 1).int() << 8
            signs, small = b[:, 74:106], bit_fields(b[:, 106:], 1, 0, 0, 4, 4, bits=4)
        case Type.IQ1_S:
            points = b[:, 2:34] | bit_fields(b[:, 34:], 2, 0, 3, 6, 9, bits=3) << 8
            signs = 255 * bit_fields(b[:, 34:], 2, 15, 15, 15, 15, bits=1)
            small = bit_fields(b[:, 34:], 2, 12, 12, bits=3)
        case Type.IQ1_M:
            points = b[:, :32] | bit_fields(b[:, 32:48], 1, 0, 4, bits=3) << 8
            signs = 255 * bit_fields(b[:, 32:48], 1, 3, 7, bits=1)
            small = bit_fields(b[:, 48:], 2, 0, 3, 6, 9, bits=3)
            scale = b[:, 49::4] >> 4 | b[:, 51::4] & 0xF0
        case _:
            raise ValueError(f"{kind.name} has no packed format")
    quant = getattr(quants, kind.name)
    quant.init_grid()
    levels = look_up(np.searchsorted(quant.grid_map, quant.grid).reshape(quant.grid_shape), points)
    return levels | fields(signs.byte(), 1, 1) << 3, 2 * small.byte() + 1, scale.repeat(1, 2)
