"""Converts keys and values, [positions, 2, heads, size], between their host layouts.

An array's element says which layout it has:

    float32, float16   the values themselves
    int16              integers times a unit that their lowest bits hold, as `cpu/src/ops/kv.h` describes
    uint8              Q8_0 blocks along the last axis
"""

import numpy as np
from numpy.typing import NDArray

from hybrid.kernels.weight_types import Floats, Type, dequantize, quantize

Element = type[np.generic]

KEY_LENGTH, VALUE_LIMIT = 46_000, 16_383
KEY_LIMIT = 16_382  # of an element, before a unit's bit is stored in it; safe on every instruction set
UNIT_BITS, UNIT_SHIFT, UNIT_BIAS, NOT_FINITE = 8, 21, (127 - 48) * 4, 255
HIDING = 2 * UNIT_BITS  # the elements of a key that hold the two units


def kv_dtype(backend: str, kv_type: str, size: int) -> Element:
    """Picks the layout in which a back end's keys and values lose nothing."""
    if kv_type == "q8_0":
        return np.uint8
    if backend == "numpy":  # the reference adds no rounding
        return np.float32
    return np.int16 if (backend, kv_type) == ("cpu", "auto") and size >= HIDING else np.float16


def kv_row_shape(heads: int, size: int, dtype: Element) -> tuple[int, int, int]:
    """Gives the shape of one position of one layer: keys, then values."""
    return 2, heads, size // Type.Q8_0.block * Type.Q8_0.block_bytes if dtype is np.uint8 else size


def host_row(shape: tuple[int, ...], backend: str, kv_type: str) -> tuple[tuple[int, ...], Element]:
    """Gives the shape and element on the host of a KV cache's row, which a model declared as `shape`."""
    if len(shape) == 1:
        return shape, np.float32
    dtype = kv_dtype(backend, kv_type, shape[2])
    return kv_row_shape(shape[1], shape[2], dtype), dtype


def kv_floats(rows: NDArray[np.generic]) -> Floats:
    """Converts from any layout to float32."""
    if rows.dtype == np.uint8:
        return dequantize(np.ascontiguousarray(rows, np.uint8), Type.Q8_0)
    if rows.dtype == np.int16:
        bits = (rows[:, 0, :, :HIDING].astype(np.int32) & 1).reshape(len(rows), rows.shape[2], UNIT_BITS, 2)
        codes = (bits << np.arange(UNIT_BITS)[:, None]).sum(axis=2).swapaxes(1, 2)
        return np.asarray(rows, np.float32) * units_of(codes)[..., None]
    return np.asarray(rows, np.float32)


def kv_as(rows: NDArray[np.generic], dtype: Element) -> NDArray[np.generic]:
    """Converts to the layout that `dtype` stands for."""
    if rows.dtype == dtype:
        return rows
    values = kv_floats(rows)
    if dtype is np.uint8:
        return quantize(values, Type.Q8_0)
    if dtype is np.int16:
        return as_integers(values)
    limit = np.finfo(np.float16 if dtype is np.float16 else np.float32).max
    return np.clip(values, -limit, limit).astype(dtype)


def units_of(codes: NDArray[np.integer]) -> Floats:
    units = ((codes.astype(np.int32) + UNIT_BIAS) << UNIT_SHIFT).view(np.float32)
    return np.where(codes == NOT_FINITE, np.float32("nan"), units)


def as_integers(values: Floats) -> NDArray[np.int16]:
    least = np.abs(values).max(axis=3) / np.array([[KEY_LIMIT], [VALUE_LIMIT]], np.float32)
    least[:, 0] = np.maximum(least[:, 0], np.linalg.norm(values[:, 0], axis=2) / KEY_LENGTH)
    codes = (-(-np.abs(least).view(np.int32) >> UNIT_SHIFT) - UNIT_BIAS).clip(0, NOT_FINITE)
    exact = np.nan_to_num(values / units_of(codes)[..., None])
    bits = codes.swapaxes(1, 2)[:, :, None] >> np.arange(UNIT_BITS)[:, None] & 1
    bits = bits.reshape(len(values), values.shape[2], HIDING)
    exact[:, 0, :, :HIDING] = 2 * np.rint((exact[:, 0, :, :HIDING] - bits) / 2) + bits
    return np.asarray(np.rint(exact), np.int16)
