# ruff: noqa: RUF001
import importlib
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from gguf.vocab import bytes_to_unicode

from bench.draft_languages import coverage, qwen35
from bench.models.shape_model import VOCAB
from hybrid import hub
from hybrid.kernels.ops import Memory, Span, Step, text_positions
from hybrid.kernels.tensor import Type
from hybrid.models import draft_vocab
from hybrid.models.draft_vocab import ASCII, SYMBOLS, WINDOW, DraftVocab, DraftVocabHead, token_scripts
from hybrid.models.weights import load_weights
from hybrid.runtime.devices import open_host_backend
from hybrid.runtime.runner import Runner
from hybrid.settings import Settings
from tests.support.models import likeliest, tensor

EXCHANGES = {
    "Chinese": (
        "天空为什么是蓝的？",
        "阳光由各种颜色的光组成。它穿过大气层时，会被空气中的分子散射，而波长较短的蓝光比红光散射得强烈得多，"
        "所以我们从各个方向都能看到蓝色。\n\n1. **白天**：太阳位置较高，天空呈现蓝色。\n"
        "2. **傍晚**：光线经过的路程更长，剩下的主要是红色和橙色。",
    ),
    "Russian": (
        "Как сварить рис?",
        "Промойте рис в холодной воде, пока она не станет прозрачной. Залейте его двумя стаканами воды, "
        "посолите и доведите до кипения. Затем убавьте огонь, накройте крышкой и варите около 15 минут.",
    ),
    "Hindi": (
        "चाय कैसे बनाएं?",
        "एक बर्तन में पानी उबालें और उसमें चाय की पत्ती, अदरक और इलायची डालें। "
        "फिर दूध और चीनी मिलाकर 2 मिनट तक पकाएँ, और छानकर गरम परोसें।",
    ),
}
ENGLISH = "The user asks a simple question — “how?” — so a short answer will do. Let me think it over. " * 5


@pytest.fixture(scope="module")
def real():
    return DraftVocab(qwen35()[1], VOCAB)


def encode(text):
    return qwen35()[0].encode(text)


@pytest.mark.parametrize("thought", ["", ENGLISH], ids=["at once", "after English reasoning"])
@pytest.mark.parametrize("language", EXCHANGES)
def test_nine_tenths_of_a_reply_to_a_short_question_can_be_drafted(real, language, thought):
    question, answer = EXCHANGES[language]
    header = f"<|im_end|>\n<|im_start|>assistant\n<think>\n{thought}\n</think>\n\n"
    prompt = encode(f"<|im_start|>user\n{question}{header}")
    tokens = prompt + encode(answer)
    share, rows = coverage(real, tokens, range(len(prompt) + 1, len(tokens)))
    assert share >= 0.9
    assert rows < VOCAB / 4
    assert thought or coverage(real, tokens, range(len(prompt) + 1, len(prompt) + 21))[0] >= 0.9


def test_english_scores_the_first_and_last_ids_and_never_reads_the_whole_vocabulary(monkeypatch):
    monkeypatch.delattr(draft_vocab, "token_scripts")
    vocabulary = DraftVocab(qwen35()[1], VOCAB)
    parts = vocabulary.choose(encode(f"{ENGLISH} a café 🙂"))
    scored = np.concatenate([vocabulary.core, *map(vocabulary.ids, parts)])
    assert sorted(scored) == [*range(32_768), *range(VOCAB - 512, VOCAB)]


def test_code_after_chinese_soon_has_the_common_tokens_and_then_no_others(real):
    chinese, code = (
        encode(EXCHANGES["Chinese"][1]),
        encode("def total(orders):\n    return sum(orders)\n" * 9),
    )
    assert ASCII not in real.choose(chinese)
    assert all(ASCII in real.choose(chinese + code[:count]) for count in range(8, len(code)))
    assert real.choose(chinese + code) == [ASCII]


def stored(*pieces):
    encoded = (piece if isinstance(piece, bytes) else piece.encode() for piece in pieces)
    return [piece.decode("latin-1").translate(bytes_to_unicode()) for piece in encoded]


def test_a_token_has_the_script_of_its_letters_whatever_is_beside_them():
    groups = [
        [*stored(" the", "", "\0\n"), "<a b\0>", "<用>"],
        stored("。", "🙂", b"\xe4\xbd", b"\xa0"),
        stored("好", "，你好", b"\xe5\xa5\xbd\xe4"),
        stored(" да", "«я"),
        stored("ा", " है"),
        stored("する", "使う"),
    ]
    scripts = iter(token_scripts([text for group in groups for text in group]))
    assert [{next(scripts) for _ in group} for group in groups] == [{ASCII}, {SYMBOLS}, {2}, {3}, {4}, {5}]


# A small vocabulary whose scripts lie mixed, unlike Qwen's: after the core, token i has letter i % 4.
LETTERS = ("a", "я", "好", "क")
SMALL = stored(*("a" * 16), *(LETTERS[i % 4] for i in range(16, 200)))
CONTEXTS = {letter: [100 + i] * WINDOW for i, letter in enumerate(LETTERS)}


@pytest.fixture
def small(monkeypatch):
    for name, value in {"CORE_FIRST": 16, "CORE_LAST": 4, "COMMON_END": 32}.items():
        monkeypatch.setattr(draft_vocab, name, value)


@pytest.fixture(scope="module")
def demo():
    return load_weights(hub.resolve("demo"))


def open_backend(name, weights):
    if name == "cuda":
        return importlib.import_module("tests.support.gpu").gpu_backend()
    return closing(open_host_backend(weights, Settings(backend=name, threads=1 if name == "cpu" else None)))


@pytest.mark.parametrize("name", ["numpy", "cpu", "cuda"])
def test_the_pick_follows_the_language_and_each_script_is_loaded_once(small, demo, monkeypatch, name):
    scores = np.random.default_rng(0).permutation(200) - 300.0
    head = tensor(np.outer(scores, np.ones(32)), Type.F16)
    step = Step(np.zeros(1, np.int32), text_positions(0, 1), (Span(Memory(), 0, range(1)),))
    with open_backend(name, demo) as backend:
        loads, matrix = [], backend.matrix
        monkeypatch.setattr(backend, "matrix", lambda *rows: loads.append(rows) or matrix(*rows))
        short = DraftVocabHead(backend, head, DraftVocab(SMALL, 200), backend.constant(np.ones((1, 32))))
        chosen = [short.rows_for(CONTEXTS[letter]) for letter in LETTERS * 2]
        picks = [np.concatenate([r.ids for r in rows])[short.score(rows, step).argmax()] for rows in chosen]
    core = [*range(16), *range(196, 200)]
    scored = [range(16, 32), *(range(16 + i, 196, 4) for i in (1, 2, 3))]
    assert picks == [max([*core, *ids], key=scores.__getitem__) for ids in scored] * 2
    assert len(set(picks)) == 4
    assert len(loads) == 5  # the core, the common part and three scripts


def test_a_script_that_does_not_fit_costs_only_its_drafts(small, demo, monkeypatch, caplog):
    def fail(rows):
        raise MemoryError("injected")

    with open_backend("numpy", demo) as backend:
        short = DraftVocabHead(
            backend, tensor(np.ones((200, 32))), DraftVocab(SMALL, 200), backend.buffer(1, 32)
        )
        monkeypatch.setattr(backend, "matrix", fail)
        assert [len(short.rows_for(CONTEXTS["я"])) for _ in range(2)] == [1, 1]
    assert caplog.text.count("injected") == 1


def test_a_runner_drafts_from_the_script_of_its_context(demo, monkeypatch):
    def draft(token_texts):
        file = replace(demo.file, metadata={**demo.file.metadata, "tokenizer.ggml.tokens": token_texts})
        with open_backend("cpu", demo) as backend:
            runner = Runner(replace(demo, file=file), backend, mtp=True)
            runner.extend(range(300, 330))
            return likeliest(runner, 330, 4)

    wanted = draft(stored("a") * demo.config.vocab)  # the core holds all of so small a vocabulary
    for name in ("CORE_FIRST", "CORE_LAST", "COMMON_END"):
        monkeypatch.setattr(draft_vocab, name, 1)
    assert draft(stored("я") * demo.config.vocab) == wanted != draft(stored("a") * demo.config.vocab)
