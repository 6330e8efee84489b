"""Trains hybrid/data/demo.gguf on one thread: `python -m bench.train_demo`.

The run is seeded, but its bits depend on the CPU and on the versions of torch and Python, whose manual is its
prose. tests/hybrid/test_demo.py says whether a new file is good enough.
"""

import argparse
import json
import time
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F

from bench.train_demo import network as n
from bench.train_demo.batches import (
    CONTEXT,
    CONTROL,
    MARKERS,
    MARKUP,
    TEMPLATE,
    batch,
    rare_pieces,
    train_tokenizer,
)
from bench.train_demo.lessons import Teacher

BATCH_TOKENS = 1536


class Stage(NamedTuple):
    steps: int
    rate: float  # scales the learning rates
    short_until: int  # copying is found sooner in short rows
    draft_from: int  # the step at which the MTP head joins in


SCHOOL = Stage(2000, 1.0, 250, 1000)
REVIEW = Stage(400, 0.25, 0, 0)  # the same lessons, with the rare tokens mixed in


class Muon(torch.optim.Optimizer):
    """Applies momentum, orthogonalised by Newton-Schulz steps.

    torch's own Muon uses bfloat16, which most CPUs emulate.
    """

    def __init__(self, matrices: list[Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for matrix in (matrix for matrix in group["params"] if matrix.grad is not None):
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            x = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.1), 0.9)
            tall = x.shape[0] > x.shape[1]
            x = (x.T if tall else x) / (x.norm() + 1e-12)
            for _ in range(4):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            matrix.mul_(1 - 0.03 * group["lr"]).sub_(x.T if tall else x, alpha=group["lr"])


def losses(network: n.Network, rows: list[Tensor], draft: bool) -> list[Tensor]:
    tokens, taught, positions, bias = rows
    asked, wanted = taught[:, 1:], tokens[:, 1:][taught[:, 1:]]
    states = [hidden[:, :-1][asked] for hidden in network(tokens, positions, bias, draft)]
    terms = [F.cross_entropy(states[0] @ network.token_embd.weight.T, wanted)]
    if draft:
        # The head drafts further tokens from its own hidden state, so that has to resemble the model's.
        terms.append(0.3 * F.cross_entropy(states[1] @ network.token_embd.weight.detach().T, wanted))
        terms.append(0.2 * F.mse_loss(states[1], states[0].detach()))
    return terms


def train(network: n.Network, teacher: Teacher, tokenizer: Tokenizer, stage: Stage) -> None:
    matrices = [m.weight for m in network.modules() if isinstance(m, torch.nn.Linear) and m.out_features > 8]
    rest = [p for p in network.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [
        Muon(matrices, 0.02 * stage.rate),
        torch.optim.AdamW(rest, 0.008 * stage.rate, (0.9, 0.98), weight_decay=0, fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            o, lambda step: min((step + 1) / 30, 1, 1.5 * (1 - step / stage.steps))
        )
        for o in optimizers
    ]
    recent = []
    for step in range(stage.steps):
        length = 128 if step < stage.short_until else teacher.choice([128, 256, 256, 384, 512])
        terms = losses(
            network, batch(teacher, tokenizer, BATCH_TOKENS // length, length), step >= stage.draft_from
        )
        network.zero_grad()
        sum(terms).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for part in (*optimizers, *schedules):
            part.step()
        recent.append([term.item() for term in terms] + [0.0] * (3 - len(terms)))
        if len(recent) == 50:
            means = " ".join(f"{mean:.4f}" for mean in torch.tensor(recent).mean(0))
            print(f"step {step + 1}: losses {means}, {time.process_time():.0f} s of CPU", flush=True)
            recent.clear()


def write(path: Path, network: n.Network, tokenizer: Tokenizer) -> None:
    out = gguf.GGUFWriter(path, "qwen35")
    out.add_name("demo")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    out.add_float32("general.sampling.temp", 0.0)
    sizes = {
        "block_count": n.LAYERS + 1,
        "nextn_predict_layers": 1,
        "full_attention_interval": n.INTERVAL,
        "context_length": CONTEXT,
        "embedding_length": n.HIDDEN,
        "feed_forward_length": n.FFN,
        "attention.head_count": n.HEADS,
        "attention.head_count_kv": n.KV_HEADS,
        "attention.key_length": n.HEAD_SIZE,
        "attention.value_length": n.HEAD_SIZE,
        "rope.dimension_count": n.ROPE_SIZE,
        "ssm.conv_kernel": n.CONV_TAPS,
        "ssm.state_size": n.STATE_SIZE,
        "ssm.group_count": n.KEY_HEADS,
        "ssm.time_step_rank": n.VALUE_HEADS,
        "ssm.inner_size": n.VALUE_HEADS * n.STATE_SIZE,
    }
    for key, size in sizes.items():
        out.add_uint32(f"qwen35.{key}", size)
    out.add_rope_dimension_sections([3, 3, 2, 0])
    out.add_rope_freq_base(n.ROPE_THETA)
    out.add_layer_norm_rms_eps(n.EPS)

    tokens = [MARKERS.get(token, token) for token in map(tokenizer.id_to_token, range(n.VOCAB))]
    kinds = dict.fromkeys([*CONTROL, *MARKERS.values()], gguf.TokenType.CONTROL) | dict.fromkeys(
        MARKUP, gguf.TokenType.USER_DEFINED
    )
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("qwen35")
    out.add_token_list(tokens)
    out.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
    out.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    out.add_eos_token_id(tokens.index("<|im_end|>"))
    out.add_pad_token_id(tokens.index("<|endoftext|>"))
    out.add_add_bos_token(False)
    out.add_chat_template(TEMPLATE)

    for name, values in network.tensors():
        out.add_tensor(name, (values.half() if values.ndim == 2 and "conv" not in name else values).numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parents[2] / "hybrid" / "data" / "demo.gguf"
    )
    parser.add_argument("--resume", action="store_true", help="skip to the review of the file at --out")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(args.seed)
    teacher, network = Teacher(args.seed), n.Network()
    tokenizer = train_tokenizer(teacher)
    if not args.resume:
        train(network, teacher, tokenizer, SCHOOL)
        write(args.out, network, tokenizer)
    teacher, network = Teacher(args.seed + 1), n.Network()
    teacher.rare = rare_pieces(tokenizer)
    network.load({tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(args.out).tensors})
    train(network, teacher, tokenizer, REVIEW)
    write(args.out, network, tokenizer)


if __name__ == "__main__":
    main()
