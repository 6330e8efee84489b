import unicodedata
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybrid import hub
from hybrid.errors import ContextLengthError, ModelError, RequestError
from hybrid.modelfile.header import read_gguf
from hybrid.text import tokenizer as module
from hybrid.text.tokenizer import SPLITS, Tokenizer
from tests.support.vocabulary import metadata

TOKENIZER = Tokenizer(metadata())
FAMILIES = [Tokenizer(metadata(pre=pre)) for pre in ("qwen35", "qwen2", "llama-bpe", "smollm", "gpt-2")]


def spelt(tokenizer, text):
    return [tokenizer.piece(token) for token in tokenizer.encode(text)]


@pytest.fixture(scope="module")
def qwen(oracle):
    return Tokenizer(read_gguf(oracle / "vocab-qwen35.gguf").metadata)


def test_the_oracle_texts_tokenise_exactly(oracle, qwen):
    texts = (oracle / "vocab-qwen35.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in (oracle / "vocab-qwen35.out").read_text().splitlines()
    ]
    assert len(texts) == 50
    verbatim = qwen.verbatim()  # the ids are llama.cpp's, which leaves out Qwen's NFC
    assert [verbatim.encode(text) for text in texts] == expected
    assert [qwen.encode(text) for text in texts] == [
        verbatim.encode(unicodedata.normalize("NFC", text)) for text in texts
    ]
    assert [qwen.decode(ids) for ids in expected] == texts


def test_the_families_split_numbers_and_marks_their_own_way():
    qwen35, qwen2, llama, smollm, gpt2 = FAMILIES
    assert spelt(qwen35, "e\u0305") == [b"e\xcc", b"\x85"]
    assert spelt(qwen2, "e\u0305") == [b"e", b"\xcc", b"\x85"]
    assert spelt(qwen2, "123") == spelt(smollm, "123") == [b"1", b"2", b"3"]
    assert spelt(llama, "0123") == [b"0", b"12", b"3"]
    assert spelt(gpt2, "0123") == [b"0", b"123"]


def test_only_qwens_tokenizers_compose_text_and_never_across_a_token():
    composed = "Tiếng Việt 한국어 " * 400
    decomposed = unicodedata.normalize("NFD", composed)
    qwen35, qwen2, *others = FAMILIES
    for tokenizer in (qwen35, qwen2):
        assert tokenizer.encode(decomposed) == tokenizer.encode(composed)
        assert spelt(tokenizer, "<think>\u0338")[0] == b"<think>"  # NFC would join the last two into one
    for tokenizer in (qwen35.verbatim(), *others):
        assert tokenizer.decode(tokenizer.encode(decomposed)) == decomposed


@pytest.mark.parametrize("pre", SPLITS)
def test_every_pre_tokenizer_keeps_all_the_text(pre):
    tokenizer, text = Tokenizer(metadata(pre=pre)), " It's 1234  naïve\r\n\n日本語\t🦙\0 "
    assert tokenizer.decode(tokenizer.encode(text)) == text


@given(st.lists(st.sampled_from([*" \n\t.,'sae123日。\u0301\xa0\x1c", "the", "  ", "aaaa"]), max_size=60))
def test_a_text_encodes_alike_when_cut_at_every_allowed_place(parts):
    text = "".join(parts)
    cuts = [0, *(cut.start() for cut in module.CUT.finditer(text)), len(text)]
    for tokenizer in FAMILIES:
        apart = [token for a, b in pairwise(cuts) for token in tokenizer.encode(text[a:b])]
        assert apart == tokenizer.encode(text)


def test_a_long_text_encodes_as_in_one_go():
    text = "the 123 aaaaa.\n\n" * 900 + "a" * 9001 + " " * 5003 + "日本。" * 3000
    assert TOKENIZER.encode(text) == list(module.run_bpe(TOKENIZER._bpe, text))


def test_special_spellings_are_tokens_only_when_asked():
    text = "a<|im_end|><think>"
    assert spelt(TOKENIZER, text) == [b"a", b"<|im_end|>", b"<think>"]
    plain = TOKENIZER.encode(text, special=False)
    assert len(plain) == len(text) and TOKENIZER.decode(plain) == text


def test_padding_has_no_text():
    assert TOKENIZER.piece(TOKENIZER.size - 1) == b""


def test_end_tokens_come_from_the_file():
    tokenizer = Tokenizer(
        metadata(eos_token_id=5, eot_token_id=6, eom_token_id=7, eos_token_ids=np.array([8]))
    )
    assert tokenizer.end_tokens == {5, 6, 7, 8, tokenizer.control["<|endoftext|>"]}


def test_bad_text_and_ids_are_refused():
    with pytest.raises(RequestError, match="lone surrogate"):
        TOKENIZER.encode("a\ud800")
    for token in (-1, TOKENIZER.size):
        with pytest.raises(RequestError, match="outside the vocabulary"):
            TOKENIZER.decode([token])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "llama"}, "'llama' is not supported"),
        ({"model": None}, "tokenizer.ggml.model"),
        ({"pre": "tekken"}, "'tekken'"),
        ({"pre": None}, "tokenizer.ggml.pre"),
        ({"pre": np.arange(3)}, "tokenizer.ggml.pre"),
        ({"tokens": None}, "tokenizer.ggml.tokens"),
        ({"tokens": []}, "tokenizer.ggml.tokens"),
        ({"tokens": np.arange(9)}, "tokenizer.ggml.tokens"),
        ({"merges": "a b"}, "tokenizer.ggml.merges"),
        ({"merges": ["x y"]}, "tokenizer.ggml.merges"),
        ({"merges": ["界界界界界界 界界界界界界"]}, "tokenizer.ggml.merges"),
        ({"merges": ["aa"]}, "tokenizer.ggml.merges"),
        ({"merges": ["</tool_response> </tool_response>"]}, "tokenizer.ggml.merges"),
        ({"token_type": np.ones(3, int)}, "token_type"),
        ({"token_type": [np.ones(3, int), np.ones(2, int)]}, "token_type"),
        ({"eos_token_id": 10**6}, "eos_token_id"),
        ({"bos_token_id": "x"}, "bos_token_id"),
        ({"eos_token_ids": np.array([1, -4])}, "eos_token_ids"),
        ({"eos_token_ids": [np.ones(3, int), np.ones(2, int)]}, "eos_token_ids"),
    ],
)
def test_a_malformed_vocabulary_is_refused_by_name(changes, cause):
    with pytest.raises(ModelError, match=cause):
        Tokenizer(metadata(**changes))


@pytest.mark.parametrize("size", [3 << 20, 8 << 20])
@pytest.mark.parametrize("unit", ["the ", "a", "ab", "1", "日本", "<|im_end|>", " "])
def test_a_huge_prompt_is_refused_after_little_work(unit, size, monkeypatch):
    tokenizer, encoded, run_bpe = Tokenizer(metadata()), [], module.run_bpe
    monkeypatch.setattr(module, "run_bpe", lambda bpe, text: encoded.append(len(text)) or run_bpe(bpe, text))
    with pytest.raises(ContextLengthError, match="at least") as caught:
        tokenizer.encode_prompt(unit * (size // len(unit)), 262_144)
    assert caught.value.prompt_tokens >= 262_144
    assert sum(encoded) < 200_000


@pytest.mark.parametrize("unit", [" ", ".", "internationalization"])
def test_8_mb_of_long_tokens_is_refused_by_its_size(qwen, unit):
    with pytest.raises(ContextLengthError, match="limit of 16 bytes a token"):
        qwen.encode_prompt(unit * ((8 << 20) // len(unit)), 262_144)


@pytest.mark.parametrize("unit", ["the the ", "a", " ", "a, ", "<|im_end|>"])
def test_a_long_prompt_that_just_fits_is_not_refused(unit):
    text = unit * (270_001 // len(unit))
    ids = TOKENIZER.encode(text)
    assert TOKENIZER.encode_prompt(text, len(ids) + 1) == ids


def test_all_pieces_at_once_are_those_of_each_token():
    metadata = dict(read_gguf(hub.resolve("demo")).metadata)
    texts = list(metadata["tokenizer.ggml.tokens"])
    types = metadata["tokenizer.ggml.token_type"].tolist()
    metadata["tokenizer.ggml.tokens"] = [*texts, "añ日Ġ", "", texts[300], "Ġñ"]
    metadata["tokenizer.ggml.token_type"] = np.array([*types, 1, 1, 1, 1])
    tokenizer = Tokenizer(metadata)
    assert tokenizer.pieces() == [tokenizer.piece(token) for token in range(tokenizer.size)]
