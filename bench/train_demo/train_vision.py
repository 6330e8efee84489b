"""Trains hybrid/data/mmproj-demo.gguf on one thread: `python -m bench.train_demo.train_vision`.

The demo model stays frozen, so its replies to text do not change. The encoder learns embeddings that make
it name a plain image's colour. tests/hybrid/vision/test_encoder.py says whether a new file is good enough.
"""

import argparse
import random
import time
from pathlib import Path

import gguf
import torch
from torch import Tensor
from torch.nn import functional as F

from bench.train_demo import Muon
from bench.train_demo import network as n
from bench.train_demo.vision import VisionEncoder, write
from hybrid.hub import DEMO
from hybrid.modelfile.header import read_model
from hybrid.settings import Settings
from hybrid.text.frontend import FrontEnd

BATCH_TOKENS = 1280
COLOURS = {
    "Red": [(255, 0, 0), (200, 30, 30)],
    "Green": [(0, 255, 0), (0, 128, 0), (40, 170, 60)],
    "Blue": [(0, 0, 255), (30, 70, 200)],
    "Yellow": [(255, 255, 0), (240, 220, 40)],
    "Orange": [(255, 150, 0)],
    "Purple": [(128, 0, 128), (150, 40, 200)],
    "Black": [(0, 0, 0)],
    "White": [(255, 255, 255)],
}
QUESTIONS = (
    "What colour is this?",
    "What colour is this picture?",
    "What colour is it?",
    "What is the colour of this image?",
    "Which colour is the picture?",
    "Name the colour.",
    "What is in this picture?",
    "What is this?",
    "Describe the image.",
    "",
)


def random_grid(rng: random.Random, most: int) -> tuple[int, int]:
    """Picks an image's rows and columns of tokens: mostly few, as those cost the least."""
    tokens, ratio = 64 * (most / 64) ** rng.random() ** 2, 2 ** rng.uniform(-1, 1)
    return round((tokens / ratio) ** 0.5), round((tokens * ratio) ** 0.5)


def lesson(rng: random.Random, colour: str) -> tuple[str, str, str]:
    """Returns the text before the image, the rest of the prompt, and the reply."""
    question = rng.choice(QUESTIONS).replace("colour", rng.choice(["colour", "color"]))
    before, after = (question, "") if rng.random() < 0.4 else ("", question)
    prompt, reply = f"{after}<|im_end|>\n<|im_start|>assistant\n<think>\n", f"{colour}.<|im_end|>"
    closing = "\n</think>\n\n"
    prompt, reply = (prompt, closing + reply) if rng.random() < 0.6 else (prompt + closing, reply)
    return f"<|im_start|>user\n{before}<|vision_start|>", f"<|vision_end|>{prompt}", reply


def loss_of(
    vision: VisionEncoder, network: n.Network, front_end: FrontEnd, rng: random.Random, most: int
) -> Tensor:
    rows, columns = random_grid(rng, most)
    names = (rng.sample(list(COLOURS), len(COLOURS)) * 2)[: max(2, BATCH_TOKENS // (rows * columns + 32))]
    colours = torch.tensor([rng.choice(COLOURS[name]) for name in names]) + 12 * torch.randn(len(names), 3)
    images = vision(colours.clamp(0, 255) / 127.5 - 1, rows, columns)
    grid = F.pad(torch.cartesian_prod(torch.arange(rows), torch.arange(columns)), (1, 0))
    inputs, positions, targets = [], [], []
    for name, image in zip(names, images, strict=True):
        before, after, reply = (front_end.tokenizer.encode(text) for text in lesson(rng, name))
        ends = [network.token_embd(torch.tensor(ids)) for ids in (before, [*after, *reply[:-1]])]
        inputs.append(torch.cat([ends[0], image, ends[1]]))
        first, last = (torch.arange(len(end))[:, None].expand(-1, 3) for end in ends)
        positions.append(torch.cat([first, len(before) + grid, len(before) + max(rows, columns) + last]))
        targets.append(F.pad(torch.tensor(reply), (len(inputs[-1]) - len(reply), 0), value=-1))
    length = -(-max(map(len, inputs)) // n.CHUNK) * n.CHUNK
    x, positions = (
        torch.stack([F.pad(t, (0, 0, 0, length - len(t))) for t in each]) for each in (inputs, positions)
    )
    wanted = torch.stack([F.pad(t, (0, length - len(t)), value=-1) for t in targets])

    pairs = torch.arange(n.ROPE_SIZE // 2)
    angles = positions[:, None, :, pairs % 3] * n.ROPE_THETA ** -(2 * pairs / n.ROPE_SIZE)
    causal = torch.full((length, length), -torch.inf).triu(1)
    for layer in network.blk[:-1]:
        if isinstance(layer, n.DeltaBlock):
            layer.carried = torch.zeros_like(layer.carried)
        x = layer(x, angles, causal)
    logits = network.output_norm(x[wanted >= 0]) @ network.token_embd.weight.T
    return F.cross_entropy(logits, wanted[wanted >= 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DEMO.with_name("mmproj-demo.gguf"))
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(args.seed)
    rng, vision, network = random.Random(args.seed), VisionEncoder(), n.Network().requires_grad_(False)
    network.load({tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(DEMO).tensors})
    front_end = FrontEnd(read_model(DEMO), Settings())

    matrices = [layer.weight for layer in (vision.ffn_up, vision.ffn_down, vision.mm0, vision.mm2)]
    rest = [p for p in vision.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [Muon(matrices, 0.03), torch.optim.AdamW(rest, 0.015, (0.9, 0.98), weight_decay=0)]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            o, lambda step: min((step + 1) / 10, 1, 1.5 * (1 - step / args.steps))
        )
        for o in optimizers
    ]
    recent = []
    for step in range(args.steps):
        loss = loss_of(vision, network, front_end, rng, most=100 if step < args.steps / 4 else 1024)
        vision.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(vision.parameters(), 1.0)
        for part in (*optimizers, *schedules):
            part.step()
        recent.append(loss.item())
        if len(recent) == 50:
            print(
                f"step {step + 1}: loss {sum(recent) / 50:.4f}, {time.process_time():.0f} s of CPU",
                flush=True,
            )
            recent.clear()
            write(args.out, vision)
    write(args.out, vision)


if __name__ == "__main__":
    main()
