"""Tokenizer metadata small enough to write out, with Qwen3.5's control and markup tokens."""

from pathlib import Path

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

import hybrid

MERGES = ["Ġ Ġ", "ĠĠ ĠĠ", "Ċ Ċ", "Ġ t", "h e", "Ġt he", "a a", "aa aa", "1 2", "12 3", ". Ċ", "e Ì", "' s"]
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
QWEN = (Path(hybrid.__file__).parent / "text" / "qwen35.jinja").read_text("utf-8")


def metadata(template=QWEN, **changes):
    """`changes` set keys under `tokenizer.ggml`; None removes one."""
    plain = sorted(ByteLevel.alphabet()) + [merge.replace(" ", "") for merge in MERGES]
    tokens = [*plain, *CONTROL, *MARKUP, "[PAD]"]
    values = {
        "model": "gpt2",
        "pre": "qwen35",
        "tokens": tokens,
        "token_type": np.array([1] * len(plain) + [3] * len(CONTROL) + [4] * len(MARKUP) + [5]),
        "merges": MERGES,
        "eos_token_id": tokens.index("<|endoftext|>"),
    } | changes
    found = {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}
    return found | {"tokenizer.chat_template": template}
