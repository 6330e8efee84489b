"""Builds the demo's tokenizer, and packs lessons into conversations as its template renders them."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from bench.train_demo.lessons import CODE, PROSE, Lesson, Teacher
from bench.train_demo.network import VOCAB

CONTEXT = 16_384
CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
# The image's markers take the ids of the bytes FD to FF, which UTF-8 never holds.
MARKERS = {"ý": "<|vision_start|>", "þ": "<|image_pad|>", "ÿ": "<|vision_end|>"}
QWEN35_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = Path(__file__).with_name("template.jinja").read_text()

_jinja = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
_jinja.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
_template = _jinja.from_string(TEMPLATE)


def preamble(system: str, tools: list[dict[str, Any]]) -> str:
    """Returns what the template writes before the first question."""
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": ""}]
    return _template.render(messages=messages, tools=tools).rpartition("<|im_start|>user")[0]


def train_tokenizer(teacher: Teacher) -> Tokenizer:
    texts = []
    for _ in range(1500):
        tools = teacher.tools() if teacher.random() < 0.2 else []
        texts.append(preamble("", tools))
        for lesson in teacher.lessons(tools, 60):
            texts += ["user", lesson.question, "assistant", lesson.reasoning, lesson.answer]
    # No token joins a space to a capital, or a mark to a line's end, so that a copy keeps its tokens.
    apart = re.compile("|".join([*map(re.escape, CONTROL + MARKUP), " (?=[A-Z])", r"(?<=[^>\n])(?=\n)"]))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN35_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - len(CONTROL + MARKUP),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((part for text in texts for part in apart.split(text)), trainer)
    tokenizer.add_special_tokens(CONTROL + MARKUP)
    return tokenizer


def rare_pieces(tokenizer: Tokenizer) -> list[str]:
    """Lists the tokens that the prose and code hardly hold, which the model would not learn to copy."""
    counts = Counter(tokenizer.encode(PROSE + CODE).ids)
    tokens = (tokenizer.id_to_token(i) for i in range(VOCAB - len(CONTROL + MARKUP)) if counts[i] < 25)
    pieces = (decoders.ByteLevel().decode([token]).strip() for token in tokens)
    whole = [piece for piece in pieces if piece and piece.isprintable() and "\ufffd" not in piece]
    return [*whole, *"àèïñöüß\u2019\u2014"]


class Conversation:
    """Builds one short row of a batch that imitates a long context.

    Its positions jump ahead, and an attention bias makes filler count as many tokens.
    """

    def __init__(self, teacher: Teacher, tokenizer: Tokenizer, length: int) -> None:
        self.teacher, self.tokenizer = teacher, tokenizer
        self.rows: list[tuple[int, bool, int, float]] = []  # token, whether taught, position, attention bias
        self.position, self.stretched = 0, teacher.random() < 0.5
        tools = teacher.tools() if length >= 256 and teacher.random() < 0.4 else []
        system = teacher.system(length // 8) if teacher.random() < 0.4 else ""
        self.add(self.encode(preamble(system, tools)), filler=not tools)
        while len(self.rows) < length:
            if self.stretched and self.rows and teacher.random() < 0.5:
                self.position += int((CONTEXT - self.position) ** teacher.uniform(0.4, 0.99))
            for lesson in teacher.lessons(tools, (length - len(self.rows)) // 2 - 10):
                self.turn(lesson)
        del self.rows[length:]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def add(self, tokens: list[int], taught: bool = False, filler: bool = False) -> None:
        bias = self.teacher.uniform(0, 4) if filler and self.stretched else 0.0
        self.rows += [(token, taught, self.position + i, bias) for i, token in enumerate(tokens)]
        self.position = min(self.position + len(tokens), CONTEXT - 1024)

    def say(self, text: str, closing: str, cut: bool) -> None:
        """Adds the model's text and its closing. After a cut, the closing is not taught."""
        tokens = self.encode(text)
        self.add(tokens[: self.teacher.randint(2, 5)] if cut else tokens, taught=True)
        self.add(self.encode(closing), taught=not cut)

    def turn(self, lesson: Lesson) -> None:
        chance = self.teacher.random
        self.add(self.encode("<|im_start|>user\n"))
        self.add(self.encode(lesson.question), filler=len(lesson.question) > 80 and lesson.by_heart)
        self.add(self.encode("<|im_end|>\n<|im_start|>assistant\n"))
        style = chance()  # thinking, not thinking, or an earlier turn that has lost its reasoning
        if style < 0.4:
            self.add(self.encode("<think>\n"))
            self.say(lesson.reasoning, "\n</think>\n\n", cut=chance() < 0.15)
        elif style < 0.75:
            self.add(self.encode("<think>\n\n</think>\n\n"))
        self.say(lesson.answer, "<|im_end|>", cut=lesson.by_heart and chance() < 0.75)
        self.add(self.encode("\n"))


def batch(teacher: Teacher, tokenizer: Tokenizer, rows: int, length: int) -> list[torch.Tensor]:
    """Returns tokens, the loss mask, positions and attention biases, each [rows, length]."""
    table = torch.tensor([Conversation(teacher, tokenizer, length).rows for _ in range(rows)])
    tokens, taught, positions, bias = table.unbind(-1)
    return [tokens.long(), taught.bool(), positions, bias]
