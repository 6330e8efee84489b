"""Builds a tiny Qwen3.5 model that writes any given texts, to test whatever reads a model's output.

    path = scripted.build(tmp_path / "model.gguf", {"greet": "Hello!"})
    hybrid.load(path).chat("greet", thinking=False).text  # "Hello!"

Every weight in its layers is zero, so the next token depends on the last token alone. Each token of a reply
is a vocabulary entry of its own, whose embedding equals the output row of the token that follows it. The chat
template is Qwen3.5's, followed by a cue: a token of white space that leads to the first token of one reply.
"""

import json
from dataclasses import dataclass

import numpy as np
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from tests.support import vocabulary
from tests.support.models import tensor, write

REASONING = "Let me see."
HIDDEN = 32  # a token's code is its id in binary, one bit to an element
SIZES = {
    "block_count": 2,
    "full_attention_interval": 2,
    "context_length": 65536,
    "embedding_length": HIDDEN,
    "feed_forward_length": 32,
    "attention.head_count": 1,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.inner_size": 32,
    "ssm.group_count": 1,
    "ssm.time_step_rank": 1,
}
BLOCK = {  # the shapes of a block's tensors at those sizes
    **{f"{name}_norm.weight": 32 for name in ("attn", "post_attention")},
    **{f"ffn_{name}.weight": (32, 32) for name in ("gate", "up", "down")},
}
DELTA_NET = {
    "attn_qkv.weight": (96, 32),
    "attn_gate.weight": (32, 32),
    "ssm_alpha.weight": (1, 32),
    "ssm_beta.weight": (1, 32),
    "ssm_conv1d.weight": (96, 4),
    "ssm_a": 1,
    "ssm_dt.bias": 1,
    "ssm_norm.weight": 32,
    "ssm_out.weight": (32, 32),
}
ATTENTION = {
    "attn_q.weight": (64, 32),
    **{f"attn_{name}.weight": (32, 32) for name in ("k", "v", "output")},
    **{f"attn_{name}_norm.weight": 32 for name in ("q", "k")},
}


@dataclass(frozen=True)
class Script:
    """What the model writes with thinking off, and with it on (after the prompt's `<think>` line).

    A string is cut into tokens of a few bytes, also inside tags and characters. A list gives the tokens.
    """

    plain: str | list[str]
    thinking: str | list[str]


def after_reasoning(answer, reasoning=REASONING):
    """Makes the script of a model that closes its reasoning properly and then writes `answer`."""
    thought = f"{reasoning}\n</think>\n\n"
    return Script(answer, thought + answer if isinstance(answer, str) else [thought, *answer])


def build(path, replies, token_bytes=3, template=vocabulary.QWEN):
    """Writes the model to `path`, and returns it.

    `replies` maps the text of a conversation's last message to a `Script`, or to an answer that follows
    `REASONING`. Any other message gets the reply under "", or else an empty one.
    """
    scripts = {
        message: reply if isinstance(reply, Script) else after_reasoning(reply)
        for message, reply in ({"": ""} | replies).items()
    }
    texts = [text for script in scripts.values() for text in (script.plain, script.thinking)]
    cues = [f"{n:016b}".translate({ord("0"): "\v", ord("1"): "\f"}) for n in range(len(texts))]
    tokens, following, firsts = [], {}, []
    for text in texts:
        ids = range(len(tokens), len(tokens) + len(cut := tokens_of(text, token_bytes)))
        tokens += cut
        firsts.append(ids[0] if ids else None)
        following |= {token: token + 1 for token in ids[:-1]}
    kinds = [TokenType.NORMAL] * len(tokens) + [TokenType.USER_DEFINED] * len(cues)
    following |= {len(tokens) + n: first for n, first in enumerate(firsts) if first is not None}

    # The ordinary vocabulary comes last, because of two tokens with one text a prompt gets the later.
    pairs = json.dumps(
        {message: cues[2 * n : 2 * n + 2] for n, message in enumerate(scripts)}, ensure_ascii=False
    )
    keys = vocabulary.metadata(
        f"{template}{{%- set cues = {pairs} %}}{{%- if add_generation_prompt %}}"
        "{{- cues.get(messages[-1].content, cues[''])[0 if enable_thinking is false else 1] }}{%- endif %}"
    )
    tokens += cues + keys["tokenizer.ggml.tokens"]
    end = tokens.index("<|im_end|>", len(kinds))
    keys |= {
        "general.architecture": "qwen35",
        **{f"qwen35.{key}": value for key, value in SIZES.items()},
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": np.concatenate([kinds, keys["tokenizer.ggml.token_type"]]),
        "tokenizer.ggml.eos_token_id": end,
    }

    codes = (np.arange(len(tokens))[:, None] >> np.arange(HIDDEN) & 1) * 2.0 - 1
    tensors = {
        "token_embd.weight": tensor(codes[[following.get(token, end) for token in range(len(tokens))]]),
        "output_norm.weight": tensor(np.ones(HIDDEN)),
        "output.weight": tensor(32 * codes),  # any other token's logit is lower by 64 or more
    }
    for layer, mixer in enumerate([DELTA_NET, ATTENTION]):
        tensors |= {f"blk.{layer}.{name}": tensor(np.zeros(shape)) for name, shape in (BLOCK | mixer).items()}
    return write(path, keys, tensors)


def tokens_of(text, token_bytes):
    """Cuts a reply into tokens, in the alphabet of a byte-level vocabulary."""
    if isinstance(text, str):
        data = text.encode()
        pieces = [data[at : at + token_bytes] for at in range(0, len(data), token_bytes)]
    else:
        pieces = [piece.encode() for piece in text]
    alphabet = bytes_to_unicode()
    return ["".join(alphabet[byte] for byte in piece) for piece in pieces]
