"""Declares the C library's structures and entry points, as `src/runtime/` declares them."""

import ctypes
import enum
from ctypes import POINTER, c_bool, c_char_p, c_double, c_float, c_int, c_int32, c_int64, c_void_p
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from hybrid.errors import BackendError
from hybrid.kernels.tensor import Type

ISAS = ("zen5", "avx512", "avxvnni", "avx2", "i8mm", "neon", "portable")  # the fastest first
LINE, STRIP, PAGE, MAX_TAPS = 64, 32, 256, 16
SLAB, TALL, PATCH_BLOCK = 256, 6, 96

Kind = enum.IntEnum(
    "Kind",
    "EMBED NORM MATMUL SWIGLU DELTA APPEND_KV ATTEND EXPERTS SHIFT HADAMARD SILU MIX_STREAMS ADD_STREAMS "
    "GATE_STREAMS CONVOLVE COPY_LAST ONE_ROW",
    start=0,
)
VisionKind = enum.IntEnum("VisionKind", "PACK_LINEAR LINEAR STORE_PATCHES ATTEND_PATCHES", start=0)
ROUNDED = {Type.F16: 144, Type.BF16: 145}  # the C code's numbers for those that it multiplies in int16
KV_TYPES = ("float16", "int16", "uint8")  # the host's element for each `KvType`


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Structure(ctypes.Structure):
    """One that the C code declares under the same name."""


class View(Structure):
    _fields_ = fields((c_void_p, "data"), (c_int32, "stride width"))


class Norm(Structure):
    _fields_ = fields((c_void_p, "weight"), (c_float, "eps"))


class Part(Structure):
    _fields_ = fields(
        (c_void_p, "data codebook scales"),
        (c_int64, "expert_bytes row_bytes"),
        (c_int32, "type packed experts rows columns"),
    )


class Matrix(Structure):
    _fields_ = fields((POINTER(Part), "parts"), (c_int32, "count"))


class Packing(Structure):
    _fields_ = fields(
        (POINTER(Part), "part"),
        (Part, "target"),
        (c_void_p, "file"),
        (c_int64, "file_bytes"),
        (c_int32, "tiles_done"),
    )


class Delta(Structure):
    _fields_ = fields(
        (c_int32, "key_heads value_heads key_size value_size taps grouped sigmoid_gate"),
        (c_void_p, "conv a dt_bias"),
        (Norm, "norm"),
        (c_int32, "conv_state state"),
        (c_void_p, "log"),
    )


class StateCopy(Structure):
    _fields_ = fields((c_void_p, "strips host"), (c_int32, "heads rows columns store"))


class Kv(Structure):
    _fields_ = fields((POINTER(c_void_p), "pages"), (c_int32, "heads size type"))


class Indexer(Structure):
    _fields_ = fields((c_int32, "heads size block top rows"), (Norm, "q_norm k_norm"))


class Attention(Structure):
    _fields_ = fields(
        (c_int32, "heads gated rotated kv"),
        (Norm, "q_norm k_norm"),
        (c_void_p, "frequencies"),
        (Indexer, "indexer"),
    )


class Streamed(Structure):
    _fields_ = fields((c_void_p, "parts rows ready fetch"))


class Experts(Structure):
    _fields_ = fields(
        (c_int32, "top_k"), (Matrix, "gate up down"), (View, "route shared"), (c_void_p, "streamed")
    )


class Hadamard(Structure):
    _fields_ = fields((c_void_p, "signs"), (c_int32, "block inverse grid_rows grid_columns"))


class Convolution(Structure):
    _fields_ = fields((c_void_p, "weights"), (c_int32, "taps dilation"))


class Op(Structure):
    _fields_ = fields(
        (c_int32, "kind flag window"),
        (c_float, "factor"),
        (View, "out x y z"),
        (Norm, "norm"),
        (Matrix, "w up"),
        (c_void_p, "layer"),
    )


class Span(Structure):
    _fields_ = fields((c_void_p, "states checkpoint kvs"), (c_int32, "start first_row rows"))


class Step(Structure):
    _fields_ = fields(
        (c_void_p, "tokens positions embeddings"),
        (POINTER(Span), "spans"),
        (c_int32, "rows span_count"),
        (c_void_p, "poll"),
    )


class Linear(Structure):
    _fields_ = fields((c_void_p, "halves units bias"), (c_int32, "rows columns"))


class LayerNorm(Structure):
    _fields_ = fields((c_void_p, "weight bias"), (c_float, "eps"), (c_int32, "width"))


class PatchKv(Structure):
    _fields_ = fields((c_void_p, "keys values key_units value_units"), (c_int32, "patches heads size"))


class VisionOp(Structure):
    _fields_ = fields(
        (c_int32, "kind rows start epilogue"),
        (View, "out x rope"),
        (LayerNorm, "norm"),
        (Linear, "w"),
        (Part, "source"),
        (PatchKv, "kv"),
    )


CONSTANTS = {"LINE": LINE, "STRIP": STRIP, "PAGE": PAGE, "MAX_TAPS": MAX_TAPS, "KINDS": len(Kind)}
CONSTANTS |= {"SLAB": SLAB, "TALL": TALL, "PATCH_BLOCK": PATCH_BLOCK}
REBUILD = "reinstall hybrid with pip's --force-reinstall --no-cache-dir"

SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "size": (c_int, c_char_p),
    "tile": (c_int, c_char_p),
    "open": (c_void_p, c_char_p, c_int),
    "close": (None, c_void_p),
    "packed_bytes": (c_int, c_char_p, c_int, c_int),
    "pack": (None, c_void_p, POINTER(Packing), c_int, POINTER(c_bool)),
    "run": (c_bool, c_void_p, POINTER(Op), c_int, POINTER(Step), c_void_p),
    "vision": (c_bool, c_void_p, POINTER(VisionOp)),
    "copy_kv": (None, c_void_p, POINTER(Kv), c_int, c_int, c_void_p, c_int64, c_bool),
    "copy_states": (None, c_void_p, POINTER(StateCopy), c_int),
    "peak": (c_double, c_void_p),
    "bandwidth": (c_double, c_void_p, c_void_p, c_int64),
}


def load_library(path: Path | None = None) -> ctypes.CDLL:
    """Loads the package's library. Raises OSError if there is none, BackendError if it is stale."""
    path = path or next(Path(__file__).parent.glob(f"_native*{EXTENSION_SUFFIXES[-1]}"), None)
    if path is None:
        raise OSError(f"the C kernels were not built; to see why, {REBUILD} --verbose")
    library = ctypes.CDLL(str(path))
    if difference := first_difference(library):
        raise BackendError(f"{path} was built from other sources ({difference} differs); {REBUILD}")
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(library, f"hybrid_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def first_difference(library: ctypes.CDLL) -> str | None:
    """Names an entry point, a structure or a constant on which the library and this module disagree."""
    for name in SIGNATURES:
        if not hasattr(library, f"hybrid_{name}"):
            return f"hybrid_{name}"
    sizes = {each.__name__: ctypes.sizeof(each) for each in Structure.__subclasses__()} | CONSTANTS
    return next((name for name, size in sizes.items() if library.hybrid_size(name.encode()) != size), None)


def runnable_isas(library: ctypes.CDLL) -> list[str]:
    return [isa for isa in ISAS if library.hybrid_tile(isa.encode())]
