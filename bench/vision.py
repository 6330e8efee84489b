"""Times the first token about a new image, beside llama-server's, and the vision encoder's time and memory.

    python -m bench.models.shape_model 0.8b model.gguf && python -m bench.models.shape_mmproj 0.8b mmproj.gguf
    python -m bench.vision reply model.gguf mmproj.gguf --llama FOLDER
    python -m bench.vision encoder mmproj.gguf

`reply` fails if hybrid is less than 2.5 times as fast, and `vision` if memory grows faster than the patches.
Linux only.
"""

import argparse
import base64
import ctypes
import io
import os
import statistics
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from bench.peers import Server, hybrid_server, llama_server, resident
from hybrid.host import default_threads
from hybrid.images import open_image
from hybrid.kernels.cpu import CpuBackend, abi
from hybrid.modelfile.header import read_gguf
from hybrid.modelfile.mmproj import read_mmproj
from hybrid.models.vision import VisionModel, working_bytes

TARGET = 2.5


def photo(seed: int, width: int = 1024, height: int = 768) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), np.uint8)
    with io.BytesIO() as file:
        Image.fromarray(coarse).resize((width, height)).save(file, "JPEG")
        return file.getvalue()


def first_token(server: Server, jpeg: bytes) -> tuple[float, int]:
    """Returns the seconds until a reply of one token, and the prompt's tokens."""
    image = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is in this image?"}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}
    start = time.perf_counter()
    reply = server.client.post("/v1/chat/completions", json=body).raise_for_status().json()
    return time.perf_counter() - start, reply["usage"]["prompt_tokens"]


def median_seconds(name: str, server: Server, rounds: int) -> float:
    """Times the first token about a new image in each round. The first includes loading our vision encoder."""
    times, tokens = zip(*(first_token(server, photo(seed)) for seed in range(rounds)), strict=True)
    print(f"{name:<13}{tokens[0]} prompt tokens: {', '.join(f'{each:.2f}' for each in times)} s", flush=True)
    return statistics.median(times)


def reply(args: argparse.Namespace) -> bool:
    flags = ("--mmproj", str(args.mmproj), "--threads", str(args.threads))
    with hybrid_server(args.model, *flags, "--no-gpu", "--cache-disk", "0") as server:
        ours = median_seconds("hybrid", server, args.rounds)
    with llama_server(args.llama, args.model, *flags, "--ctx-size", "4096", "-ngl", "0") as server:
        theirs = median_seconds("llama-server", server, args.rounds)
    print(f"{theirs / ours:.2f} times as fast; the target is {TARGET}")
    return theirs / ours >= TARGET


def vision(args: argparse.Namespace) -> bool:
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
    return per_token[-1] <= 1.1 * min(per_token[:-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    verbs = parser.add_subparsers(required=True)
    for run in (reply, vision):
        verb = verbs.add_parser(run.__name__)
        verb.set_defaults(run=run)
        if run is reply:
            verb.add_argument("model", type=Path)
            verb.add_argument("--llama", type=Path, required=True, help="the folder of llama-server")
            verb.add_argument("--rounds", type=int, default=3)
        else:
            verb.add_argument("--sizes", type=int, choices=(2, 3), default=3, help="how many sizes of image")
        verb.add_argument("mmproj", type=Path)
        verb.add_argument("--threads", type=int, default=default_threads())
    args = parser.parse_args()
    sys.exit(not args.run(args))


if __name__ == "__main__":
    main()
