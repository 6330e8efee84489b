"""Counts the instructions in NEON's prefill loops for Q4_K and Q6_K, for want of an Arm CPU to time.

    python -m bench.neon_loops aarch64-linux-gnu-gcc 'python -m ziglang cc --target=aarch64-macos'

It fails if under 65% of a loop's instructions are dot products, or if the loop spills a register.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "kernels" / "cpu" / "src" / "isa" / "neon.c"
FLAGS = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-ffp-contract=off",
]
TYPES, TARGET = ("Q4_K", "Q6_K"), 0.65


def busiest_loop(assembly: str, function: str) -> list[str]:
    """Finds the instructions of the innermost loop that has the most dot products."""
    body = re.findall(rf"^_?{function}[.\w]*:.*?\.cfi_endproc", assembly, re.MULTILINE | re.DOTALL)
    instructions, labels, loops = list[str](), dict[str, int](), list[range]()
    for line in (re.split("//|;", each)[0].strip() for each in "\n".join(body).splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line[:1].isalpha():
            instructions.append(line)
            if line.startswith(("b", "cb", "tb")) and (target := line.split()[-1]) in labels:
                loops.append(range(labels[target], len(instructions)))
    inner = (a for a in loops if not any(b != a and a.start <= b.start and b.stop <= a.stop for b in loops))
    return max((instructions[each.start : each.stop] for each in inner), key=dot_products)


def dot_products(loop: list[str]) -> int:
    return sum(line.startswith("sdot") for line in loop)


def spills(loop: list[str]) -> int:
    """Counts the stores: these loops have nothing else to write."""
    return sum(line.startswith("st") for line in loop)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("compilers", nargs="+", help="commands that compile for Arm")
    missed = False
    for compiler in parser.parse_args().compilers:
        command = [*shlex.split(compiler), *FLAGS, "-S", "-o", "-", str(SOURCE)]
        assembly = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        for kind in TYPES:
            loop = busiest_loop(assembly, f"matmul_{kind}")
            share = dot_products(loop) / len(loop)
            print(
                f"{compiler}: {kind}, {dot_products(loop)} of {len(loop)}, {share:.0%}; {spills(loop)} spills"
            )
            missed |= share < TARGET or spills(loop) > 0
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
