"""Encodes and decodes text with byte-level BPE, built from the vocabulary in a model's own file."""

import copy
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import chain, groupby, pairwise, repeat
from operator import itemgetter
from typing import Any

import numpy as np
import tokenizers
from gguf import TokenType
from numpy.typing import NDArray
from tokenizers import normalizers, pre_tokenizers

from hybrid.errors import ContextLengthError, ModelError, RequestError
from hybrid.modelfile.pre_tokenizers import COMPOSING, LLAMA3, SPLITS, pre_tokenizer_name
from hybrid.modelfile.strings import Strings
from hybrid.text.meter import spend

# A pool of tokenising threads would take cores from the forward pass.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# Places where every pattern of SPLITS starts a new word, whatever lies to either side.
CUT = re.compile(r"(?s)[ \n,.\u3002\uff0c](?<=\S |[A-Za-z0-9\u3041-\u3096\u4e00-\u9fa5].)")
PASSAGE = 4096  # characters encoded at a time
CUT_SLACK = 16  # far more tokens than cutting a word in two can add
SLICE = 32_768  # characters at a time, when sizing up an endless word
EXACT_COUNT = 262_144  # characters up to which an over-long prompt's tokens are all counted
MAX_BYTES_PER_TOKEN = 16  # over a whole prompt; real text has about 4, and only padding comes near

# Inside a token's text, keeps it from being read as that token. No valid text holds a surrogate.
GUARD = "\ud800"
# Keeps the text around it, as far as the nearest special tokens, from being normalised.
VERBATIM = "\ud802"

# Tokens are stored with each unprintable byte moved to U+0100 and up.
UNPRINTABLE = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
TO_BYTES = {256 + rank: byte for rank, byte in enumerate(UNPRINTABLE)}


class Tokenizer:
    """Turns text into ids and back. Safe to share between threads; encoding releases the GIL.

    `control` holds the tokens that structure a prompt (`<|im_end|>`), and `markup` the other tokens that are
    matched whole (`<think>`). Both map token text to id. `start_tokens` holds the BOS if the model wants one.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        pre = pre_tokenizer_name(metadata)
        token_texts = strings(metadata, "tokens")
        self.size, stored = len(token_texts), metadata["tokenizer.ggml.tokens"]
        self._texts: Iterable[str] = stored.copy() if isinstance(stored, Strings) else token_texts
        types = integers(metadata, "token_type", np.full(self.size, TokenType.NORMAL))
        if len(types) != self.size:
            raise ModelError(f"tokenizer.ggml.token_type has {len(types)} entries for {self.size} tokens")

        def of_type(*kinds: TokenType) -> dict[str, int]:
            ids = np.flatnonzero(np.isin(types, kinds)).tolist()
            return {token_texts[token]: token for token in ids if token_texts[token]}

        self.control = of_type(TokenType.CONTROL, TokenType.UNKNOWN)
        self.markup = of_type(TokenType.USER_DEFINED)
        self._whole = self.markup | self.control
        self._whole_pattern = any_of(self._whole)
        self._cuts_end_tokens = not any(CUT.search(f"a{token_text}", 2) for token_text in self._whole)
        self._bytes = {token: token_text.encode() for token_text, token in self._whole.items()}
        self._bytes |= dict.fromkeys(np.flatnonzero(np.equal(types, TokenType.UNUSED)).tolist(), b"")

        self.bos, self.eos, eot, eom = (
            checked_id(metadata.get(f"tokenizer.ggml.{key}"), key, self.size)
            for key in ("bos_token_id", "eos_token_id", "eot_token_id", "eom_token_id")
        )
        add_bos = metadata.get("tokenizer.ggml.add_bos_token", pre in LLAMA3)
        self.start_tokens = (self.bos,) if self.bos is not None and add_bos else ()
        text_ends = [token for name, token in self.control.items() if re.search("end.?of.?text", name)]
        listed = integers(metadata, "eos_token_ids", np.zeros(0, int)).tolist()
        listed = [checked_id(end, "eos_token_ids", self.size) for end in listed]
        ends = [self.eos, eot, eom, *text_ends, *listed]
        self.end_tokens = frozenset(token for token in ends if token is not None)

        vocabulary = dict(zip(token_texts, range(self.size), strict=True))
        if len(vocabulary) < self.size:  # of two tokens with one text, the BPE keeps the last
            shadowed = (
                token for token, token_text in enumerate(token_texts) if vocabulary[token_text] != token
            )
            self._bytes = {token: to_bytes(token_texts[token]) for token in shadowed} | self._bytes
        self._bpe = build_bpe(vocabulary, strings(metadata, "merges"), pre)
        self._verbatim_bpe = tokenizers.Tokenizer(self._bpe.model)  # which shares the model
        self._verbatim_bpe.pre_tokenizer = self._bpe.pre_tokenizer
        # A conversation is sent again with every turn, so its passages are remembered.
        self._remembered = lru_cache(2048)(run_bpe)

    def verbatim(self) -> "Tokenizer":
        """Returns a tokenizer that does not normalise, for text that a grammar needs byte for byte."""
        tokenizer = copy.copy(self)
        tokenizer._bpe = self._verbatim_bpe
        return tokenizer

    def encode(self, text: str, special: bool = True) -> list[int]:
        """Encodes text, with no BOS. With `special`, the texts of control and markup tokens become those."""
        check_text(text)
        return self.encode_prompt(text, special=special)

    def encode_prompt(self, text: str, context_length: int | None = None, special: bool = True) -> list[int]:
        """Encodes like `encode`, but honours GUARD and VERBATIM, and refuses early what is far too long."""
        limit = context_length if len(text) > EXACT_COUNT else None

        def check(at_least: int) -> None:
            if limit and at_least >= limit:
                raise ContextLengthError(at_least, limit, "has at least {} tokens")

        check_length(text, context_length)
        if limit and self._cuts_end_tokens:
            cuts = 0
            for start in range(0, len(text), PASSAGE):
                cuts += len(CUT.findall(text, start, start + PASSAGE))
                check(cuts)

        ids: list[int] = []
        for bpe, part in self._parts(text, special):
            spend()
            if isinstance(part, int):
                ids.append(part)
            elif len(part) <= PASSAGE:
                ids += self._remembered(bpe, part)
            else:  # one endless word: size it up in slices before paying for the whole
                estimate = len(ids)
                count = cache(lambda text: len(run_bpe(self._bpe, text)))
                for start in range(0, len(part) if limit else 0, SLICE):
                    estimate += count(part[start : start + SLICE]) - CUT_SLACK
                    check(estimate)
                ids += run_bpe(bpe, part)
            check(len(ids))
        return ids

    def _parts(self, text: str, special: bool) -> Iterator[tuple[tokenizers.Tokenizer, int | str]]:
        """Yields the ids of control and markup tokens, and the passages between, each with its BPE."""
        start = 0
        for match in chain(self._whole_pattern.finditer(text) if special else (), [None]):
            between = text[start : match.start() if match else None]
            bpe = self._verbatim_bpe if VERBATIM in between else self._bpe
            yield from zip(repeat(bpe), passages(between.replace(GUARD, "").replace(VERBATIM, "")))
            if match:
                yield bpe, self._whole[match[0]]
                start = match.end()

    def piece(self, token: int) -> bytes:
        """Returns a token's bytes, which may be part of a character. A padding token has none."""
        if not 0 <= token < self.size:
            raise RequestError(f"the token id {token} is outside the vocabulary of {self.size} tokens")
        known = self._bytes.get(token)
        return to_bytes(self._bpe.id_to_token(token) or "") if known is None else known

    def pieces(self) -> list[bytes]:
        """Returns every token's bytes, several times faster than `piece` would."""
        texts = list(self._texts)
        points = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
        last = max(TO_BYTES)
        to_byte = np.array([TO_BYTES.get(point, point) for point in range(last + 1)], np.uint8)
        raw = to_byte.take(points, mode="clip").tobytes()
        ends = np.cumsum([0, *map(len, texts)])
        pieces = [raw[start:end] for start, end in pairwise(ends.tolist())]
        foreign = np.unique(ends.searchsorted(np.flatnonzero(points > last), side="right") - 1).tolist()
        for token in (*foreign, *self._bytes):
            pieces[token] = self.piece(token)
        return pieces

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.piece, ids)).decode(errors="replace")


def check_text(text: str, path: str | None = None) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the text holds a lone surrogate (U+{ord(text[error.start]):04X}), which is not valid Unicode",
            path,
        ) from None


def check_length(text: str, context_length: int | None) -> None:
    """Refuses a text by its size alone, since megabytes of very long tokens would take seconds to count."""
    size = len(text.encode(errors="ignore")) // MAX_BYTES_PER_TOKEN if len(text) > EXACT_COUNT else 0
    if context_length and size >= context_length:
        words = f"counts as at least {{}} tokens at the limit of {MAX_BYTES_PER_TOKEN} bytes a token"
        raise ContextLengthError(size, context_length, words)


def any_of(token_texts: Iterable[str]) -> re.Pattern[str]:
    """Builds a pattern that matches the longest of the token texts; nothing, if there are none."""
    # Grouped by how they start, so that a text full of "<" does not try every one at each.
    groups = (
        f"{re.escape(head)}(?:{'|'.join(re.escape(token_text[2:]) for token_text in group)})"
        for head, group in groupby(sorted(token_texts, reverse=True), key=lambda token_text: token_text[:2])
    )
    return re.compile("|".join(groups) or "(?!)")


def passages(text: str) -> Iterator[str]:
    """Cuts text into passages of about PASSAGE characters, only where a cut cannot change its tokens."""
    start, window = 0, PASSAGE // 2
    while len(text) - start > PASSAGE and window < len(text):
        if cut := CUT.search(text, window, window + PASSAGE // 2):
            yield text[start : cut.start()]
            start = window = cut.start()
        window += PASSAGE // 2
    if start < len(text):
        yield text[start:]


def run_bpe(bpe: tokenizers.Tokenizer, text: str) -> "array[int]":
    return array("i", bpe.encode_batch_fast([text])[0].ids)  # the batch call is the one that releases the GIL


def to_bytes(token_text: str) -> bytes:
    try:
        return token_text.translate(TO_BYTES).encode("latin-1")
    except UnicodeEncodeError:  # an added token that the converter left marked as ordinary
        return token_text.encode()


def strings(metadata: Mapping[str, Any], name: str) -> list[str]:
    value: Any = metadata.get(f"tokenizer.ggml.{name}")
    if isinstance(value, Strings):
        value = list(value)
    listed = isinstance(value, Iterable) and not isinstance(value, str)
    if not listed or not isinstance(next(iter(value), "" if name == "merges" else None), str):
        raise ModelError(f"tokenizer.ggml.{name} is missing, or is not a list of strings")
    return list(value)


def integers(metadata: Mapping[str, Any], name: str, default: NDArray[Any]) -> NDArray[Any]:
    value = metadata.get(f"tokenizer.ggml.{name}", default)
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu":
        raise ModelError(f"tokenizer.ggml.{name} is not a list of integers")
    return value


def checked_id(token: Any, key: str, size: int) -> int | None:
    if token is not None and not (isinstance(token, int) and 0 <= token < size):
        raise ModelError(
            f"tokenizer.ggml.{key} is {token!r:.80}, which is not an id in the vocabulary of {size} tokens"
        )
    return token


def most_bytes(texts: Iterable[str]) -> int:
    """Returns the longest text's length in UTF-8. The byte 0xFF never occurs there, so it separates them."""
    joined = np.frombuffer("\udcff".join(texts).encode(errors="surrogateescape"), np.uint8)
    return int(np.diff(np.flatnonzero(joined == 0xFF), prepend=-1, append=len(joined)).max()) - 1


def build_bpe(vocabulary: dict[str, int], merges: list[str], pre: str) -> tokenizers.Tokenizer:
    """Builds the library's tokenizer.

    This is most of a small model's load time, so the merges are checked one by one only after a failure.
    """
    try:
        if most_bytes(merges) > most_bytes(vocabulary) + 1:
            raise ValueError("a merge is longer than any token")  # which would make the library panic
        pairs = list(map(itemgetter(0, 2), map(str.partition, merges, repeat(" "))))
        bpe = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, ignore_merges=pre in LLAMA3))
    except Exception as error:  # the library raises no narrower type
        fault = f"does not fit the vocabulary: {error!s:.200}"
        for merge in merges:
            if merge.replace(" ", "", 1) not in vocabulary:
                fault = f"has {merge[:80]!r}, which makes no token of the vocabulary"
                break
        raise ModelError(f"tokenizer.ggml.merges {fault}") from None
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in SPLITS[pre]]
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    if pre in COMPOSING:
        bpe.normalizer = normalizers.NFC()
    return bpe
