"""The feed-forward layers: SwiGLU, and a mixture of SwiGLU experts."""

from typing import Any

from hybrid.errors import ModelError
from hybrid.kernels.ops import Experts, Program
from hybrid.modelfile.metadata import Keys
from hybrid.models.builder import Builder
from hybrid.models.config import MAX_EXPERTS, MAX_TOP_K, Config
from hybrid.models.layers.block import Branch
from hybrid.models.linear import record_input


class SwiGlu:
    def __init__(self, c: Config, build: Builder, suffix: str = "") -> None:
        self.gate = build.matrix(f"ffn_gate{suffix}", c.ffn, c.hidden)
        self.up = build.matrix(f"ffn_up{suffix}", c.ffn, c.hidden)
        self.rotated = build.rotated(c.hidden, f"ffn_gate{suffix}", f"ffn_up{suffix}")
        self.down = build.linear(c.ffn, {f"ffn_down{suffix}": c.hidden})
        self.gated = build.buffer("ffn", c.ffn)

    def record(self, p: Program, branch: Branch) -> None:
        """down · (silu(gate · u) * (up · u))"""
        x, norm = record_input(p, self.rotated, branch.x, branch.norm)
        p.swiglu(self.gated, x, self.gate, self.up, norm)
        self.down.record(p, branch.out, self.gated, add=branch.add)


class MixtureOfExperts:
    def __init__(self, c: Config, build: Builder) -> None:
        self.router = build.linear(c.hidden, {"ffn_gate_inp": c.experts, "ffn_gate_inp_shexp": 1})
        self.shared_expert = SwiGlu(c, build, "_shexp")
        self.op = Experts(
            c.experts,
            c.top_k,
            gate=build.matrix("ffn_gate_exps", c.experts, c.expert_ffn, c.hidden),
            up=build.matrix("ffn_up_exps", c.experts, c.expert_ffn, c.hidden),
            down=build.matrix("ffn_down_exps", c.experts, c.hidden, c.expert_ffn),
        )
        self.u = build.buffer("layer input", c.hidden)
        self.route = build.buffer("route", c.experts + 1)
        self.shared = build.buffer("shared expert", c.hidden)

    def record(self, p: Program, branch: Branch) -> None:
        """The top experts of u, weighted by the router, + the shared expert of u, times its gate"""
        u = self.u if branch.norm else branch.x
        if branch.norm:
            p.norm(u, branch.x, branch.norm)
        self.router.record(p, self.route, u)
        self.shared_expert.record(p, Branch(u, None, self.shared, add=False))
        p.experts(branch.out, u, self.route, self.shared, self.op, branch.add)


def feed_forward(c: Config, build: Builder) -> SwiGlu | MixtureOfExperts:
    return MixtureOfExperts(c, build) if c.experts else SwiGlu(c, build)


def ffn_sizes(keys: Keys) -> dict[str, Any]:
    if not (experts := keys.size("expert_count", 0, least=0, most=MAX_EXPERTS)):
        return {"ffn": keys.size("feed_forward_length")}
    if (top_k := keys.size("expert_used_count", most=MAX_TOP_K)) > experts:
        raise ModelError(f"expert_used_count is {top_k}, but there are only {experts} experts")
    return {
        "ffn": keys.size("expert_shared_feed_forward_length", 0, least=0) or keys.size("feed_forward_length"),
        "experts": experts,
        "top_k": top_k,
        "expert_ffn": keys.size("expert_feed_forward_length"),
    }
