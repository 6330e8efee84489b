"""Times each feature through HTTP, the command line and Python, beside the peers, and prints one table.

    python -m bench.speed --llama LLAMA/build/bin --ik IK/build/bin --models FOLDER --json FILE [NAME ...]

Each NAME selects some rows; the default is all but deep-both and 27b-mtp. SIZE-MIX, such as 2b-IQ3_S, gives
that shape's prefill and plain decoding. Missing model files are written to FOLDER. What FILE already holds is
not measured again, so an interrupted run goes on where it stopped.

Servers take turns on the same prompts, and a figure is the median of its rounds. A peer's cell shows its best
flags, and a ratio to a peer is one of speed. Run nothing else meanwhile. Linux only.
"""

import argparse
import compileall
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import hybrid
from bench.features import inference, inputs, jobs
from bench.features.harness import Bench
from bench.features.inference import FLASH_NEXT, Q4_0_8B, Q4_4B, Q4_MOE, Case, floats, low_bit, mtp, plain
from bench.features.table import HEADER, IK, LLAMA, PEERS, Row, markdown
from hybrid.host import default_threads

Rows = Callable[[Bench], Iterator[Row]]

ROWS: dict[str, Rows] = {  # the most important first
    "0.8b": partial(plain, case=Q4_0_8B),
    "0.8b-mtp": partial(mtp, case=Q4_0_8B),
    "4b": partial(plain, case=Q4_4B),
    "4b-mtp": partial(mtp, case=Q4_4B),
    "moe": partial(plain, case=Q4_MOE),
    "moe-mtp": partial(mtp, case=Q4_MOE),
    "deep": partial(inference.deep, peers=[IK]),
    "27b": inference.largest,
    "launch": inference.launch,
    "f16": partial(plain, case=floats("F16")),
    "bf16": partial(plain, case=floats("BF16")),
    "interfaces": inference.interfaces,
    "score": jobs.score,
    "embed": jobs.embed,
    "beside": jobs.beside,
    "batches": jobs.batches,
    "numpy": inference.numpy,
    "rerank": jobs.rerank,
    "act": jobs.act,
    "convert": jobs.convert,
    "q2_0": partial(low_bit, mix="Q2_0"),
    "q1_0": partial(low_bit, mix="Q1_0"),
    "rotation": inference.rotation,
    "flash-next": partial(plain, case=FLASH_NEXT),
    "parallel": inference.parallel,
    "image": jobs.image,
    "sparse": inference.sparse,
}
ON_REQUEST: dict[str, Rows] = {  # each adds minutes
    "deep-both": partial(inference.deep, peers=PEERS),  # llama.cpp is far behind its fork at depth
    "27b-mtp": partial(mtp, case=inference.Q4_27B),
}


def main() -> None:
    known = ROWS | ON_REQUEST
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(ROWS), metavar="NAME", help=", ".join(known))
    parser.add_argument("--llama", type=Path, metavar="FOLDER", help="holds llama.cpp's programs")
    parser.add_argument("--ik", type=Path, metavar="FOLDER", help="holds ik_llama.cpp's programs")
    parser.add_argument("--models", type=Path, metavar="FOLDER", required=True)
    parser.add_argument("--json", type=Path, help="keeps the rows, and every round's figures")
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    peers = {peer: folder for peer, folder in ((LLAMA, args.llama), (IK, args.ik)) if folder}
    if unknown := [name for name in args.names if name not in known and not inputs.NAME.fullmatch(name)]:
        parser.error(f"no row is named {unknown[0]}; give SIZE-MIX, or some of {', '.join(known)}")
    if empty := [folder for folder in peers.values() if not (folder / "llama-server").is_file()]:
        parser.error(f"{empty[0]} holds no llama-server")
    args.models.mkdir(parents=True, exist_ok=True)
    # As an install does. Under PYTHONDONTWRITEBYTECODE, a checkout would be compiled at every launch.
    for source in Path(hybrid.__file__).parent.iterdir():  # one by one, since two of the folders are links
        (compileall.compile_dir if source.is_dir() else compileall.compile_file)(source, quiet=1)
    bench = Bench(args.models, peers, args.threads, args.json)
    for name in args.names:
        if name in bench.rows:
            print(f"{name}: kept from {args.json}", file=sys.stderr)
            continue
        start = time.perf_counter()
        try:
            bench.rows[name] = list(known.get(name, partial(plain, case=Case(name, name)))(bench))
        except KeyboardInterrupt:
            break
        except Exception:  # the other rows are still worth having
            traceback.print_exc()
            continue
        bench.save()
        lines = markdown(HEADER, bench.rows[name]).splitlines()[2:]
        print(f"{name}: {time.perf_counter() - start:.0f} s", *lines, sep="\n", file=sys.stderr)
    print(markdown(HEADER, (row for name in args.names for row in bench.rows.get(name, ()))))
    missing = [name for name in args.names if name not in bench.rows]
    sys.exit(f"not measured: {', '.join(missing)}" if missing else 0)


if __name__ == "__main__":
    main()
