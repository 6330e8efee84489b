"""Compiles every launch of the published shapes ahead of time, and reports what each needs of a GPU.

    python -m bench.gpu_compile [--cards 86 gfx1100 ...] [--shapes 4b vision ...] [--kernels NAME...]
                                [--types [TYPE...]] [--json]

It needs no GPU, and TRITON_INTERPRET must be unset. It exits 1 if a kernel exceeds its GPU's shared memory,
if a kernel of a decoding step spills registers, or if too little of the 4B's decoding can fill a large GPU.

Instructions are counted in the machine code, each once however often it runs, and times the kernel's warps.
The count for a weight is that of the decoding matmul's loop, over the weights that one pass of it reads.
Grids are those of a step of one row, or for a prefill kernel, of the longest step.
"""

import argparse
import contextlib
import io
import json
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, astuple, dataclass
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from triton.backends.compiler import GPUTarget

from bench.models import shape_model
from hybrid.kernels.gpu import formats, repack
from hybrid.kernels.gpu.activations import MATVEC_ROWS
from hybrid.kernels.gpu.backend import GpuBackend, Matrix
from hybrid.kernels.gpu.device import FEW_ROWS, MAX_ROWS, Device
from hybrid.kernels.gpu.linear import PROGRAMS
from hybrid.kernels.gpu.matvec import matvec
from hybrid.kernels.ops import PATCH_PIECE, Epilogue, Memory, Norm, Span, Step, text_positions
from hybrid.kernels.tensor import Tensor, Type
from hybrid.models.weights import Weights
from hybrid.runtime.runner import Runner

SHARED_BYTES = {
    "80": 163 << 10,
    "86": 99 << 10,
    "89": 99 << 10,
    "90": 227 << 10,
    "120": 99 << 10,
}  # a program's
SHARED_BYTES |= dict.fromkeys(["gfx1100", "gfx1151", "gfx1201"], 64 << 10)
INSTRUCTION_BYTES, WARP = 16, 32
TENSOR = re.compile(r"\b(HMMA|IMMA|HGMMA|IGMMA)\.|v_wmma")
FILLING_SHARE = 0.9  # of the 4B's decoded bytes, that must go through launches of PROGRAMS or more
VISION_WIDTH, VISION_FFN = 1152, 4304  # the 27B's encoder
SHAPES = {  # the arguments of `header`
    "0.8b": ("0.8b", "Q4_K_M"),
    "4b": ("4b", "Q4_K_M"),
    "27b": ("27b", "Q4_K_M"),
    "35b-a3b": ("35b", "Q4_K_M"),
    "bonsai": ("27b", "Q2_0"),
    "flash-next": ("flash-next", "Q2_0"),
}


@dataclass(frozen=True)
class Compiled:
    card: str
    kernel: str
    detail: str
    decoding: bool
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: int
    tensor_instructions: int
    instructions_per_weight: float | None
    grids: list[tuple[int, ...]]

    @property
    def acceptable(self) -> bool:
        return self.shared_bytes <= SHARED_BYTES[self.card] and not (self.decoding and self.spilled_bytes)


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


def nvidia_code(compiled: Any, log: str) -> tuple[int, int, list[str]]:
    """Gives a kernel's registers, spilled bytes and instructions."""
    (registers,) = re.findall(r"Used (\d+) registers", log)
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return int(registers), spilled, disassemble(compiled.asm["cubin"])


def amd_code(compiled: Any) -> tuple[int, int, list[str]]:
    """Gives the same. A kernel's private segment holds all that does not stay in registers."""
    listing = compiled.asm["amdgcn"]
    figures = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size):\s+(\d+)", listing))
    code = re.findall(r"^\t([a-z]+_\w+)", listing, re.MULTILINE)
    return int(figures["vgpr_count"]), int(figures["private_segment_fixed_size"]), code


@dataclass(frozen=True)
class AbsentDriver:
    """As much of a driver as compiling asks for. Triton keeps its kernels by device, so each card is one."""

    card: str

    def get_current_device(self) -> str:
        return self.card

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return (
            GPUTarget("cuda", int(self.card), WARP)
            if self.card.isdigit()
            else GPUTarget("hip", self.card, WARP)
        )


class Recorder(Device):
    """Has no memory and runs nothing. It adds up the bytes of weights that launches of each size read."""

    where, coarse = torch.device("meta"), False

    def __init__(self) -> None:
        super().__init__()
        self.bytes_by_programs = Counter[int]()

    def upload(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), device=self.where)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **constants: Any) -> None:
        assert 0 < grid[0] < 1 << 31 and all(0 < size < 1 << 16 for size in grid[1:]), grid
        if kernel is matvec:
            given: dict[str, Any] = dict(zip(kernel.arg_names, args, strict=False))
            row = sum(given[name][0].nbytes for name in ("w", "up") if given[name] is not None)
            self.bytes_by_programs[math.prod(grid)] += row * given["outputs"] * grid[1]


class Compiler(Recorder):
    """Compiles each launch, as Triton would specialise it."""

    def __init__(self, card: str, only: list[str]) -> None:
        super().__init__()
        self.card, self.arch, self.only, self.rows = card, arch_of(card), only, 0
        self.kernels: dict[str, Compiled] = {}

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **constants: Any) -> None:
        super().launch(kernel, grid, *args, **constants)
        if self.only and kernel.__name__ not in self.only:
            return
        with contextlib.redirect_stdout(io.StringIO()) as log:
            compiled = kernel.warmup(*args, grid=grid, **constants, enable_fp_fusion=True)
        if compiled.hash not in self.kernels:
            self.kernels[compiled.hash] = self.describe(compiled, log.getvalue(), constants)
        known = self.kernels[compiled.hash]
        if self.rows == (1 if known.decoding else MAX_ROWS) and grid not in known.grids:
            known.grids.append(grid)

    def describe(self, compiled: Any, log: str, constants: dict[str, Any]) -> Compiled:
        registers, spilled, code = amd_code(compiled) if self.amd else nvidia_code(compiled, log)
        names = {form: kind.name for kind, form in formats.FORMATS.items()}
        shown = (constants[key] for key in ("F", "UP", "QUERIES") if constants.get(key))
        detail = " ".join(str(names.get(value, value)) for value in shown)
        warps, per_weight = compiled.metadata.num_warps, None
        if compiled.name == "matvec" and not self.amd:
            weights = constants["ROWS"] * constants["LANES"] * formats.UNIT * (2 if constants["UP"] else 1)
            per_weight = round(longest_loop(code) * warps * WARP / weights, 1)
        return Compiled(
            *(self.card, compiled.name, detail, self.rows <= FEW_ROWS),
            *(registers, spilled, compiled.metadata.shared),
            *(warps * len(code), warps * sum(bool(TENSOR.search(line)) for line in code), per_weight, []),
        )


def arch_of(card: str) -> str:
    return f"sm_{card}" if card.isdigit() else card


class EmptyBackend(GpuBackend):
    def matrix(self, *tensors: Tensor) -> Matrix:
        return tuple(part for part, _ in repack.allocate(self.device, tensors))


def shape_weights(name: str, mtp: bool = False, layers: int | None = None) -> Weights:
    size, mix = SHAPES[name]
    shape = shape_model.SHAPES[size]
    return shape_model.header(
        shape._replace(layers=layers or shape.layers), mix, mtp, rotated=name == "bonsai"
    )


def record_types(backend: GpuBackend, types: list[Type]) -> None:
    """Records each weight type, in the 4B's FFN."""
    hidden, ffn = shape_model.SHAPES["4b"].hidden, shape_model.SHAPES["4b"].ffn
    program, x, y = backend.program(), backend.buffer(MAX_ROWS, hidden), backend.buffer(MAX_ROWS, ffn)
    for kind in types:
        up, down = (
            backend.matrix(shape_model.blank("ffn", kind, shape)) for shape in ((ffn, hidden), (hidden, ffn))
        )
        program.embed(x, up)
        program.swiglu(y, x, up, up, Norm(backend.constant(np.ones(hidden, np.float32)), 1e-6))
        program.matmul(x, y, down, add=True)


def run_vision(backend: GpuBackend) -> None:
    """Launches the vision encoder's matmul with each epilogue, on the shapes of its FFN."""
    ops = backend.vision()
    for epilogue in Epilogue:
        outputs, columns = (VISION_WIDTH, VISION_FFN)[:: 1 if epilogue == Epilogue.ADD else -1]
        w = backend.device.zeros(outputs, columns, dtype=torch.float16), backend.device.zeros(outputs)
        ops.linear(ops.buffer(PATCH_PIECE, outputs), ops.buffer(PATCH_PIECE, columns), w, None, epilogue)


def step_of(rows: int, memory: Memory) -> Step:
    for kv in memory.kvs:
        kv.reserve(rows)
    return Step(np.zeros(rows, np.int32), text_positions(0, rows), (Span(memory, 0, range(rows)),))


def compile_all(card: str, shapes: list[str], types: list[Type], only: list[str]) -> list[Compiled]:
    triton.runtime.driver.set_active(AbsentDriver(card))
    device = Compiler(card, only)
    backend = EmptyBackend(device)
    memories: list[Memory] = []  # for each of the back end's programs
    for name in filter(SHAPES.__contains__, shapes):
        for kv_type in ("f16", "q8_0"):
            memory = (
                Runner(shape_weights(name, mtp=True, layers=8), backend, kv_type, mtp=True)
                .sequence_at(0)
                .memory
            )
            memories += [memory] * (len(backend.programs) - len(memories))
    if types:
        record_types(backend, types)
        memories.append(Memory())
    for rows in (1, FEW_ROWS, MATVEC_ROWS + 1, MAX_ROWS):
        device.rows, known = rows, len(device.kernels)
        for program, memory in zip(backend.programs, memories, strict=True):
            program.launch(step_of(rows, memory))
        if rows in (FEW_ROWS, MAX_ROWS) and len(device.kernels) > known:
            raise SystemExit(f"a step of {rows} rows compiled kernels of its own, which would stall a reply")
    if "vision" in shapes:
        run_vision(backend)
    return list(device.kernels.values())


def filling_share(weights: Weights) -> float:
    """Finds the share of a token's weights that launches of PROGRAMS or more read. It compiles nothing."""
    device = Recorder()
    runner = Runner(weights, EmptyBackend(device))
    runner.programs.extend.launch(step_of(1, runner.sequence_at(0).memory))
    read = device.bytes_by_programs
    return sum(size for programs, size in read.items() if programs >= PROGRAMS) / read.total()


def print_table(kernels: list[Compiled]) -> None:
    columns = ("registers", "spilled", "shared", "total", "tensor", "a weight")
    print(f"{'card':8}{'kernel':28}{'step':8}" + "".join(f"{name:>10}" for name in columns) + "  grids")
    for k in kernels:
        name = f"{arch_of(k.card):8}{k.kernel + ' ' + k.detail:28}{'decode' if k.decoding else 'prefill':8}"
        figures = "".join(f"{'' if n is None else n:>10}" for n in astuple(k)[-len(columns) - 1 : -1])
        grids = " ".join("x".join(map(str, grid)) for grid in k.grids)
        print(f"{name}{figures}  {grids}{'' if k.acceptable else '  FAILS'}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="*", choices=[*SHAPES, "vision"], default=[*SHAPES, "vision"])
    parser.add_argument("--cards", nargs="+", choices=SHARED_BYTES, default=list(SHARED_BYTES))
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
    kernels = [k for card in args.cards for k in compile_all(card, args.shapes, types, args.kernels)]
    if args.json:
        print(json.dumps([asdict(kernel) for kernel in kernels]))
        sys.stderr.writelines(f"fails: {kernel}\n" for kernel in kernels if not kernel.acceptable)
    else:
        print_table(kernels)
    shares = {name: filling_share(shape_weights(name)) for name in args.shapes if name in SHAPES}
    for name, share in shares.items():
        line = f"{name}: {share:.1%} of the decoded bytes go through launches of {PROGRAMS} programs or more"
        print(line, file=sys.stderr if args.json else sys.stdout)
    return 0 if all(kernel.acceptable for kernel in kernels) and shares.get("4b", 1) >= FILLING_SHARE else 1


if __name__ == "__main__":
    sys.exit(main())
