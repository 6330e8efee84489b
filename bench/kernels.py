"""Times the C kernels' matmuls alone, on one thread, against the core's limits.

    python -m bench.kernels [TYPE ...] [--rows 1 4 256] [--shape 3584 1024]
        [--isa avx2] [--library OLD.so NEW.so]

Each figure is the best of many short tries, on weights that come from memory, so it holds on a busy machine
too. Several libraries take turns.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np

from hybrid.kernels.cpu import CpuBackend, abi
from hybrid.kernels.cpu.program import Program
from hybrid.kernels.ops import Memory, Span, Step, text_positions
from hybrid.kernels.tensor import Tensor, Type

STREAMED_BYTES = 96 << 20  # of weights in all, which is more than a cache holds
SECONDS = 0.5  # for each figure


def matmuls(backend: CpuBackend, kind: Type, rows: int, columns: int) -> list[Program]:
    """Records a matmul for each of several matrices. Their bytes make every scale a modest number."""
    data = np.full((rows, columns // kind.block * kind.block_bytes), 0x2C, np.uint8)
    x, out = backend.buffer(backend.max_rows, columns), backend.buffer(backend.max_rows, rows)
    x[:] = np.random.default_rng(0).normal(size=x.shape)
    programs = [backend.program() for _ in range(math.ceil(STREAMED_BYTES / data.nbytes))]
    for program in programs:
        program.matmul(out, x, backend.matrix(Tensor("w", kind, data)))
    backend.wait()
    return programs


def least_seconds(contenders: list[list[Program]], rows: int) -> list[float]:
    step = Step(np.zeros(rows, np.int32), text_positions(0, rows), (Span(Memory(), 0, range(rows)),))
    best, end = [math.inf] * len(contenders), time.perf_counter() + SECONDS * len(contenders)
    while time.perf_counter() < end:
        for programs in zip(*contenders, strict=True):
            for i, program in enumerate(programs):
                program.seconds = np.zeros(1)
                program.run(step)
                best[i] = min(best[i], program.seconds[0])
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", default=["Q4_K", "Q6_K", "Q8_0", "Q2_0", "Q1_0", "F16"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 256], help="of activations")
    parser.add_argument("--shape", type=int, nargs=2, default=[3584, 1024], help="of the weights")
    parser.add_argument("--isa")
    parser.add_argument("--library", type=Path, nargs="+", default=[None])
    args = parser.parse_args()
    peak = 0.0
    for kind in (Type[name] for name in args.types):
        libraries = map(abi.load_library, args.library)
        backends = [CpuBackend(each, args.isa or abi.runnable_isas(each)[0], 1) for each in libraries]
        contenders, weights = [matmuls(each, kind, *args.shape) for each in backends], math.prod(args.shape)
        for rows in args.rows:
            times = least_seconds(contenders, rows)
            peak = max(peak, backends[0].executor.call("peak"))
            cells = (
                f"{weights * rows / t / 1e9:6.1f} GMAC/s, {weights * rows / t / peak:4.0%} of the int8 peak, "
                f"{weights / kind.block * kind.block_bytes / t / 1e9:5.1f} GB/s"
                for t in times
            )
            print(f"{kind.name:8}{rows:4} rows  {' | '.join(cells)}", flush=True)
        for backend in backends:
            backend.close()


if __name__ == "__main__":
    main()
