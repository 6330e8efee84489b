"""Defines the demo's network in torch, for training, with the GGUF file's names and layouts."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCAB, HIDDEN, FFN, LAYERS, INTERVAL = 768, 96, 160, 4, 2
HEADS, KV_HEADS, HEAD_SIZE, ROPE_SIZE, ROPE_THETA = 4, 2, 32, 16, 1e5
KEY_HEADS, VALUE_HEADS, STATE_SIZE, CONV_TAPS = 2, 4, 32, 4
EPS = 1e-6
CHUNK = 32


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.Module):
    def __init__(self, size: int = HIDDEN, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), gain))

    def forward(self, x: Tensor) -> Tensor:
        return unit(x, x.shape[-1]) * self.weight


def unit(x: Tensor, divisor: int = 1) -> Tensor:
    return x * torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / divisor + EPS)


def scan(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor) -> list[Tensor]:
    """Runs the gated delta rule in chunks over [batch, heads, time, ...]; returns outputs and state."""
    q, k, v, beta, log_decay = (x.unflatten(2, (-1, CHUNK)) for x in (q, k, v, beta, log_decay))
    total = log_decay.cumsum(-2)
    between = (total - total.mT).clamp(-30, 0).exp().tril()
    since_start, until_end = total.clamp(min=-30).exp(), between[..., -1, :, None]
    solver = torch.linalg.solve_triangular(
        (k * beta) @ k.mT * between, torch.eye(CHUNK), upper=False, unitriangular=True
    )
    parts = (solver * beta.mT) @ v, (solver * (beta * since_start).mT) @ k, k * until_end, since_start
    states, updates = [], []
    for values, keys, late_keys, decay in zip(*(x.unbind(2) for x in parts), strict=True):
        states.append(state)
        updates.append(values - keys @ state)
        state = state * decay[..., -1:, :] + late_keys.mT @ updates[-1]
    out = (q * since_start) @ torch.stack(states, 2) + (q @ k.mT * between) @ torch.stack(updates, 2)
    return [out.flatten(2, 3), state]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn_norm, self.post_attention_norm = Norm(), Norm()
        self.ffn_gate, self.ffn_up = linear(HIDDEN, FFN), linear(HIDDEN, FFN)
        self.ffn_down = linear(FFN, HIDDEN)

    def forward(self, x: Tensor, angles: Tensor, bias: Tensor) -> Tensor:
        x = x + self.mix(self.attn_norm(x), angles, bias)
        u = self.post_attention_norm(x)
        return x + self.ffn_down(F.silu(self.ffn_gate(u)) * self.ffn_up(u))


class DeltaBlock(Block):
    def __init__(self) -> None:
        super().__init__()
        self.widths = [heads * STATE_SIZE for heads in (KEY_HEADS, KEY_HEADS, VALUE_HEADS)]
        self.attn_qkv, self.attn_gate = linear(HIDDEN, sum(self.widths)), linear(HIDDEN, self.widths[2])
        self.ssm_beta, self.ssm_alpha = linear(HIDDEN, VALUE_HEADS), linear(HIDDEN, VALUE_HEADS)
        self.ssm_norm, self.ssm_out = Norm(STATE_SIZE), linear(self.widths[2], HIDDEN)
        self.taps = nn.Parameter(torch.randn(sum(self.widths), CONV_TAPS) * 0.7)
        self.log_rate = nn.Parameter(torch.linspace(-4.0, -0.5, VALUE_HEADS))
        self.dt_bias = nn.Parameter(torch.zeros(VALUE_HEADS))
        self.carried = torch.zeros(VALUE_HEADS, STATE_SIZE, STATE_SIZE)

    def mix(self, u: Tensor, angles: Tensor, bias: Tensor) -> Tensor:
        x = F.pad(self.attn_qkv(u), (0, 0, CONV_TAPS - 1, 0))
        x = F.conv2d(x.mT[:, :, None], self.taps[:, None, None], groups=len(self.taps))[:, :, 0].mT
        q, k, v = (by_head(part, STATE_SIZE) for part in F.silu(x).split(self.widths, -1))
        q, k = (x.repeat(1, VALUE_HEADS // KEY_HEADS, 1, 1) for x in (unit(q) * STATE_SIZE**-0.5, unit(k)))
        log_decay = -self.log_rate.exp() * F.softplus(self.ssm_alpha(u) + self.dt_bias)
        # The first row starts where the last batch's ended, so that the model meets states of any age.
        state = torch.zeros(len(u), *self.carried.shape)
        state[0] = self.carried
        out, state = scan(q, k, v, by_head(self.ssm_beta(u).sigmoid(), 1), by_head(log_decay, 1), state)
        self.carried = state[0].detach()
        return self.ssm_out(self.ssm_norm(out).transpose(1, 2).flatten(2) * F.silu(self.attn_gate(u)))


class AttentionBlock(Block):
    def __init__(self) -> None:
        super().__init__()
        self.attn_q = linear(HIDDEN, 2 * HEADS * HEAD_SIZE)
        self.attn_k, self.attn_v = linear(HIDDEN, KV_HEADS * HEAD_SIZE), linear(HIDDEN, KV_HEADS * HEAD_SIZE)
        self.attn_q_norm, self.attn_k_norm = Norm(HEAD_SIZE, 1.4), Norm(HEAD_SIZE, 1.4)
        self.attn_output = linear(HEADS * HEAD_SIZE, HIDDEN)

    def mix(self, u: Tensor, angles: Tensor, bias: Tensor) -> Tensor:
        q, gate = by_head(self.attn_q(u), 2 * HEAD_SIZE).chunk(2, -1)
        q = rotate(self.attn_q_norm(q), angles)
        k = rotate(self.attn_k_norm(by_head(self.attn_k(u), HEAD_SIZE)), angles)
        v = by_head(self.attn_v(u), HEAD_SIZE)
        out = F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)
        return self.attn_output((out * gate.sigmoid()).transpose(1, 2).flatten(2))


def by_head(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    a, b, rest = x.split([ROPE_SIZE // 2, ROPE_SIZE // 2, HEAD_SIZE - ROPE_SIZE], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token_embd, self.output_norm = nn.Embedding(VOCAB, HIDDEN), Norm()
        nn.init.normal_(self.token_embd.weight, std=0.15)
        self.blk = nn.ModuleList(
            DeltaBlock() if (i + 1) % INTERVAL else AttentionBlock() for i in range(LAYERS)
        )
        head = AttentionBlock()
        norms = {name: Norm() for name in ("enorm", "hnorm", "shared_head_norm")}
        head.nextn = nn.ModuleDict(norms | {"eh_proj": linear(2 * HIDDEN, HIDDEN)})
        self.blk.append(head)

    def forward(self, tokens: Tensor, positions: Tensor, bias: Tensor, draft: bool) -> list[Tensor]:
        """Returns the hidden states and, with `draft`, the MTP head's. `bias` adds to a key's scores."""
        angles = positions[:, None, :, None] * ROPE_THETA ** -(torch.arange(0, ROPE_SIZE, 2) / ROPE_SIZE)
        bias = bias[:, None, None] + torch.full((tokens.shape[1],) * 2, -torch.inf).triu(1)
        x = embedded = self.token_embd(tokens)
        *layers, head = self.blk
        for layer in layers:
            x = layer(x, angles, bias)
        hidden = self.output_norm(x)
        if not draft:
            return [hidden]
        earlier = F.pad(hidden.detach(), (0, 0, 1, -1))
        x = head.nextn.eh_proj(torch.cat([head.nextn.enorm(embedded), head.nextn.hnorm(earlier)], -1))
        return [hidden, head.nextn.shared_head_norm(head(x, angles, bias))]

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Sets the parameters from a file's tensors; the inverse of `tensors`."""
        values = (-tensors[name] if name.endswith("ssm_a") else tensors[name] for name, _ in self.tensors())
        state = dict(zip(self.state_dict(), values, strict=True))
        self.load_state_dict({name: x.log() if name.endswith("log_rate") else x for name, x in state.items()})

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        renamed = {"taps": "ssm_conv1d.weight", "dt_bias": "ssm_dt.bias"}
        for name, values in self.state_dict().items():
            block, _, last = name.rpartition(".")
            if last == "log_rate":
                yield f"{block}.ssm_a", -values.exp()
            else:
                yield f"{block}.{renamed.get(last, last)}", values
