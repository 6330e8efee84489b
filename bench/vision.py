"""Times the vision encoder alone, and fails if its memory grows faster than the patches. Linux only.

python -m bench.models.shape_mmproj 0.8b mmproj.gguf
python -m bench.vision mmproj.gguf
"""

import argparse
import ctypes
import os
import sys
import time
from contextlib import closing
from pathlib import Path

from bench.features.inputs import photo
from bench.peers import resident
from hybrid.host import default_threads
from hybrid.images import open_image
from hybrid.kernels.cpu import CpuBackend, abi
from hybrid.modelfile.header import read_gguf
from hybrid.modelfile.mmproj import read_mmproj
from hybrid.models.vision import VisionModel, working_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mmproj", type=Path)
    parser.add_argument("--sizes", type=int, choices=(2, 3), default=3, help="how many sizes of image")
    parser.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    weights, library, per_token = read_mmproj(read_gguf(args.mmproj)), abi.load_library(), []
    with closing(CpuBackend(library, abi.runnable_isas(library)[0], args.threads)) as backend:
        network, start = VisionModel(weights, backend), time.perf_counter()
        list(network.encode(open_image(photo(0, 32, 32), 1)))
        print(f"loaded in {time.perf_counter() - start:.2f} s")
        ctypes.CDLL(None).malloc_trim(0)
        before = resident(os.getpid())
        for width, height in ((512, 384), (1024, 768), (2048, 1536))[: args.sizes]:
            image, start = open_image(photo(1, width, height), 16_384), time.perf_counter()
            grown = max(resident(os.getpid()) for _ in network.encode(image)) - before
            seconds, planned = time.perf_counter() - start, working_bytes(weights.config, image.tokens)
            print(f"{image.tokens:>5} tokens: {seconds:6.2f} s, {grown >> 20} MiB ({planned >> 20} planned)")
            per_token.append(grown / image.tokens)
    sys.exit(per_token[-1] > 1.1 * min(per_token[:-1]))


if __name__ == "__main__":
    main()
