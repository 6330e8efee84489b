"""Compiles every launch of the published shapes ahead of time, and reports what each needs of a GPU.

    python -m bench.gpu_compile [--shapes 0.8b 4b 27b 35b-a3b] [--cards 80 86 89 90 120]
                                [--kernels NAME...] [--types [TYPE...]] [--json]

It needs no GPU, and TRITON_INTERPRET must be unset. It exits 1 if a kernel exceeds its GPU's shared
memory, or if a kernel of a decoding step spills registers.

Instructions are counted in the machine code, each once however often it runs, and times the kernel's warps.
The count for a weight is that of the decoding matmul's loop, over the weights that one pass of it reads.
"""

import argparse
import contextlib
import io
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from hybrid.kernels.gpu import formats, repack
from hybrid.kernels.gpu.activations import MATVEC_ROWS
from hybrid.kernels.gpu.backend import GpuBackend, Matrix
from hybrid.kernels.gpu.device import FEW_ROWS, MAX_ROWS, Device
from hybrid.kernels.ops import Memory, Norm, Span, Step, text_positions
from hybrid.kernels.tensor import Tensor, Type
from hybrid.modelfile.header import ModelFile
from hybrid.models.config import Config
from hybrid.models.registry import survey
from hybrid.models.weights import Weights
from hybrid.runtime.runner import Runner

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # for one block
INSTRUCTION_BYTES, WARP = 16, 32
TENSOR = re.compile(r"\b(HMMA|HGMMA)\.")
SHAPES = {  # hidden, FFN, query heads, KV heads, value heads, experts
    "0.8b": (1024, 3584, 8, 2, 16, 0),
    "4b": (2560, 9216, 16, 4, 32, 0),
    "27b": (5120, 17408, 24, 4, 48, 0),
    "35b-a3b": (2048, 512, 16, 2, 32, 256),
}


@dataclass(frozen=True)
class Compiled:
    gpu: int
    kernel: str
    detail: str
    decoding: bool
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: int
    tensor_instructions: int
    instructions_per_weight: float | None

    @property
    def acceptable(self) -> bool:
        return self.shared_bytes <= SHARED_BYTES[self.gpu] and not (self.decoding and self.spilled_bytes)


def disassemble(cubin: bytes) -> list[str]:
    """Lists a kernel's instructions, without the padding at its end."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", listing)
    while code[-1] == "NOP":
        code.pop()
    return code


def longest_loop(code: list[str]) -> int:
    """Counts the instructions that the longest backward branch spans."""
    branches = ((at, re.search(r"\bBRA\b.* 0x([0-9a-f]+)$", line)) for at, line in enumerate(code))
    return max(at + 1 - int(found[1], 16) // INSTRUCTION_BYTES for at, found in branches if found)


class AbsentDriver:
    """As much of a driver as compiling asks for. Triton keeps its kernels by device, so each GPU is one."""

    def __init__(self, gpu: int) -> None:
        self.gpu = gpu

    def get_current_device(self) -> int:
        return self.gpu

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.gpu, 32)


class Compiler(Device):
    """Has no memory, and compiles each launch, as Triton would specialise it, in place of running it."""

    where, coarse = torch.device("meta"), False

    def __init__(self, gpu: int, only: list[str]) -> None:
        super().__init__()
        self.gpu, self.arch, self.only, self.decoding = gpu, f"sm_{gpu}", only, False
        self.kernels: dict[str, Compiled] = {}

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **constants: Any) -> None:
        assert 0 < grid[0] < 1 << 31 and all(0 < size < 1 << 16 for size in grid[1:]), grid
        if self.only and kernel.__name__ not in self.only:
            return
        with contextlib.redirect_stdout(io.StringIO()) as log:
            compiled = kernel.warmup(*args, grid=grid, **constants, enable_fp_fusion=True)
        if compiled.hash in self.kernels:
            return
        (registers,) = re.findall(r"Used (\d+) registers", log.getvalue())
        spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log.getvalue())))
        names = {form: kind.name for kind, form in formats.FORMATS.items()}
        shown = (constants[key] for key in ("F", "UP", "QUERIES") if constants.get(key))
        detail = " ".join(str(names.get(value, value)) for value in shown)
        code, warps, per_weight = disassemble(compiled.asm["cubin"]), compiled.metadata.num_warps, None
        if compiled.name == "matvec":
            weights = constants["ROWS"] * constants["LANES"] * formats.UNIT * (2 if constants["UP"] else 1)
            per_weight = round(longest_loop(code) * warps * WARP / weights, 1)
        self.kernels[compiled.hash] = Compiled(
            *(self.gpu, compiled.name, detail, self.decoding),
            *(int(registers), spilled, compiled.metadata.shared),
            *(warps * len(code), warps * sum(bool(TENSOR.search(line)) for line in code), per_weight),
        )


class EmptyBackend(GpuBackend):
    def matrix(self, *tensors: Tensor) -> Matrix:
        return tuple(part for part, _ in repack.allocate(self.device, tensors))


def blank(name: str, kind: Type, shape: tuple[int, ...]) -> Tensor:
    return Tensor(
        name, kind, np.broadcast_to(np.uint8(0), (*shape[:-1], shape[-1] // kind.block * kind.block_bytes))
    )


def q4_k_m(name: str) -> Type:
    if "ffn_gate_inp" in name:
        return Type.F32
    finer = re.match(r"token_embd|blk\.[01]\.(ffn_down|attn_v|attn_qkv)", name)
    return Type.Q6_K if finer else Type.Q4_K


def shape_weights(name: str) -> Weights:
    """A layer of each kind in each of Q4_K_M's two mixes, and a draft head."""
    hidden, ffn, heads, kv_heads, value_heads, experts = SHAPES[name]
    attention = (heads, kv_heads, 256, 64, 1e7, True, True)
    c = Config("qwen35", 248_320, 262_144, hidden, 1e-6, (True, False) * 2, True, ffn, *attention)
    c = replace(c, key_heads=16, value_heads=value_heads, key_size=128, value_size=128, conv_taps=4)
    if experts:
        c = replace(c, experts=experts, top_k=8, expert_ffn=ffn)
    manifest = survey(c, True, {})
    types = {name: Type.F32 if name in manifest.constants else q4_k_m(name) for name in manifest.shapes}
    return Weights(ModelFile((), {}, {}), c, {n: blank(n, types[n], s) for n, s in manifest.shapes.items()})


def record_types(backend: GpuBackend, types: list[Type]) -> None:
    """Records each weight type, in the 4B's FFN."""
    hidden, ffn, *_ = SHAPES["4b"]
    program, x, y = backend.program(), backend.buffer(MAX_ROWS, hidden), backend.buffer(MAX_ROWS, ffn)
    for kind in types:
        up, down = (backend.matrix(blank("ffn", kind, shape)) for shape in ((ffn, hidden), (hidden, ffn)))
        program.embed(x, up)
        program.swiglu(y, x, up, up, Norm(backend.constant(np.ones(hidden, np.float32)), 1e-6))
        program.matmul(x, y, down, add=True)


def compile_all(gpu: int, shapes: list[str], types: list[Type], only: list[str]) -> list[Compiled]:
    triton.runtime.driver.set_active(AbsentDriver(gpu))
    device = Compiler(gpu, only)
    backend = EmptyBackend(device)
    memories: list[Memory] = []  # for each of the back end's programs
    for name in shapes:
        for kv_type in ("f16", "q8_0"):
            memory = Runner(shape_weights(name), backend, kv_type, mtp=True).sequence_at(0).memory
            memories += [memory] * (len(backend.programs) - len(memories))
    if types:
        record_types(backend, types)
        memories.append(Memory())
    for rows in (1, FEW_ROWS, MATVEC_ROWS + 1, MAX_ROWS):
        device.decoding, known = rows <= FEW_ROWS, len(device.kernels)
        tokens, positions = np.zeros(rows, np.int32), text_positions(0, rows)
        for program, memory in zip(backend.programs, memories, strict=True):
            program.launch(Step(tokens, positions, (Span(memory, 0, range(rows)),)))
        if rows in (FEW_ROWS, MAX_ROWS) and len(device.kernels) > known:
            raise SystemExit(f"a step of {rows} rows compiled kernels of its own, which would stall a reply")
    return list(device.kernels.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--cards", nargs="+", type=int, choices=SHARED_BYTES, default=list(SHARED_BYTES))
    parser.add_argument("--kernels", nargs="+", default=[], metavar="NAME", help="only these")
    known = [kind.name for kind in formats.FORMATS]
    parser.add_argument("--types", nargs="*", choices=known, metavar="TYPE", help="also these, or else all")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")
    triton.knobs.compilation.always_compile = True  # ptxas reports spills only when it runs
    triton.knobs.nvidia.dump_ptxas_log = True

    types = [] if args.types is None else [Type[name] for name in args.types or known]
    kernels = [k for gpu in args.cards for k in compile_all(gpu, args.shapes, types, args.kernels)]
    if args.json:
        print(json.dumps([asdict(kernel) for kernel in kernels]))
        sys.stderr.writelines(f"fails: {kernel}\n" for kernel in kernels if not kernel.acceptable)
    else:
        columns = ("registers", "spilled", "shared", "total", "tensor", "a weight")
        print(f"{'gpu':7}{'kernel':28}{'step':8}" + "".join(f"{name:>10}" for name in columns))
        for k in kernels:
            name = f"sm_{k.gpu:<4}{k.kernel + ' ' + k.detail:28}{'decode' if k.decoding else 'prefill':8}"
            figures = "".join(f"{'' if n is None else n:>10}" for n in astuple(k)[-len(columns) :])
            print((name + figures).rstrip() + ("" if k.acceptable else "  FAILS"))
    return 0 if all(kernel.acceptable for kernel in kernels) else 1


if __name__ == "__main__":
    sys.exit(main())
