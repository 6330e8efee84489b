"""Chooses the tokens that the MTP head scores in speculative decoding, by the language of the last tokens.

The output matrix is up to 40% of a model's bytes, so a draft is picked from some parts of the vocabulary. BPE
numbers a script's tokens from the commonest down, wherever in the vocabulary it puts them.

    core      the first ids, and the last, where the control tokens are       always
    common    the ids after the core: with it, most of English and code       unless a script has taken over
    a script  its first tokens after the core; a large one has further parts  while it is in use
    symbols   punctuation outside ASCII, and pieces of characters             beside any script
"""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np
from gguf.vocab import bytes_to_unicode
from numpy.typing import NDArray

from hybrid.kernels.ops import Backend, Buffer, Program, Step
from hybrid.kernels.tensor import Floats, Ids, Tensor
from hybrid.modelfile.strings import Strings

log = logging.getLogger(__name__)

CORE_FIRST, CORE_LAST, COMMON_END = 8192, 512, 32_768
SCRIPT_FIRST, SCRIPT_FURTHER = 40_960, 4096  # tokens in a script's first part, and in each further one
WINDOW, USES = 64, 2  # a part is in use with so many of the last tokens; one alone may be a name
BRIEF_WINDOW = 12  # the last tokens, which decide whether the common part is scored beside a script
ASCII, SYMBOLS = 0, 1  # as scripts, and as parts: the ASCII part is the common one
# The bytes that start a letter outside ASCII, which a token text holds as themselves. E2 starts punctuation.
LETTER_LEAD = re.compile("[\xc3-\xe1\xe3-\xef]")

TokenTexts = Strings | list[str]


def has_wide_letter(token_texts: TokenTexts, token: int) -> bool:
    return 0 <= token < len(token_texts) and LETTER_LEAD.search(token_texts[token]) is not None


def script_name(character: str) -> str:
    """Returns the word that starts a letter's Unicode name, such as CYRILLIC, or "" for a symbol."""
    name = unicodedata.name(character, "") if unicodedata.category(character)[0] in "LM" else ""
    return name.partition(" ")[0]


def token_scripts(token_texts: list[str]) -> Ids:
    """Numbers each byte-level token's script: ASCII, SYMBOLS, or from 2 up. It takes one vectorised pass."""

    def code_points(text: str) -> NDArray[np.uint32]:
        return np.frombuffer(text.encode("utf-32-le"), np.uint32)

    stored = {ord(character): byte for byte, character in bytes_to_unicode().items() if byte}
    to_byte = np.array([stored.get(point, ord("?")) for point in range(max(stored) + 2)], np.uint8)
    raw = to_byte.take(code_points("".join(f"{text}?" for text in token_texts)), mode="clip")
    ends = np.cumsum(np.fromiter(map(len, token_texts), np.intp) + 1) - 1
    raw[ends] = 0  # the only zeros
    points = code_points(raw.tobytes().decode(errors="replace"))

    counts = np.bincount(points)
    wide = np.flatnonzero(counts[128:]) + 128
    # A token of two scripts takes the later name, which puts Han with kana among the Japanese.
    _, numbers = np.unique(["", *(script_name(chr(point)) for point in wide.tolist())], return_inverse=True)
    script_of = np.zeros(len(counts), np.int16)
    script_of[wide] = SYMBOLS + numbers[1:]
    starts = np.append(0, np.flatnonzero(points == 0)[:-1] + 1)
    return np.maximum.reduceat(script_of[points], starts).astype(np.intp)


class DraftVocab:
    """Divides a vocabulary into numbered parts, and says which of them suit a context."""

    def __init__(self, token_texts: TokenTexts, size: int) -> None:
        self._token_texts, self._size = token_texts, size
        self._has_wide_letter = lru_cache(4096)(partial(has_wide_letter, token_texts))
        self._rest = range(CORE_FIRST, size - CORE_LAST)
        self.core: Ids = np.r_[: min(CORE_FIRST, size), max(CORE_FIRST, self._rest.stop) : size]

    @cached_property
    def _part_of(self) -> Ids:
        """Each token's part. This takes 0.1 s, so it waits until a letter outside ASCII is in use."""
        scripts = token_scripts([*self._token_texts, ""])
        parts = np.pad(scripts, (0, max(0, self._size - len(scripts))))[: self._size]
        for script in np.flatnonzero(np.bincount(parts) > SCRIPT_FIRST):
            further = np.flatnonzero(parts == script)[SCRIPT_FIRST:]
            if script > SYMBOLS:
                parts[further] = parts.max() + 1 + np.arange(len(further)) // SCRIPT_FURTHER
        return parts

    def ids(self, part: int) -> Ids:
        """Lists a part's tokens, leaving out those of the core."""
        if part == ASCII:
            return np.arange(self._rest.start, min(self._rest.stop, COMMON_END))
        return self._rest.start + np.flatnonzero(self._part_of[self._rest.start : self._rest.stop] == part)

    def choose(self, context: Sequence[int]) -> list[int]:
        """Returns the parts to score beside the core, for the token after `context`."""
        recent = context[-WINDOW:]
        if not self._rest or sum(map(self._has_wide_letter, recent)) < USES:
            return [ASCII]
        parts = self._part_of.take(recent, mode="clip").tolist()
        scripts = [part for part, uses in Counter(parts).items() if part > SYMBOLS and uses >= USES]
        if not scripts:
            return [ASCII]
        last = zip(recent[-BRIEF_WINDOW:], parts[-BRIEF_WINDOW:], strict=True)
        plain = [token for token, part in last if part == ASCII]
        common = len(plain) >= BRIEF_WINDOW * 2 // 3 or any(token in self._rest for token in plain)
        return [ASCII] * common + [SYMBOLS, *scripts]


@dataclass(frozen=True)
class Rows:
    """Some rows of the output matrix on a back end, with the program that scores them."""

    ids: Ids
    logits: Buffer
    program: Program


class DraftVocabHead:
    """Scores the tokens of the draft vocabulary, from the hidden state in `hidden`.

    A script's rows are loaded at its first use and then kept, so changing back to it costs nothing.
    """

    def __init__(self, backend: Backend, head: Tensor, vocabulary: DraftVocab, hidden: Buffer) -> None:
        self._backend, self._head, self._vocabulary, self._hidden = backend, head, vocabulary, hidden
        self._core = self._load(vocabulary.core)
        self._parts = {ASCII: self._load(vocabulary.ids(ASCII))}

    def rows_for(self, context: Sequence[int]) -> list[Rows]:
        """Returns the rows to score after `context`, loading any that are new."""
        parts = self._vocabulary.choose(context)
        for part in set(parts) - self._parts.keys():
            try:
                self._parts[part] = self._load(self._vocabulary.ids(part))
            except (MemoryError, RuntimeError) as error:  # torch raises RuntimeError when out of memory
                log.warning("the MTP head could not load this language, and will draft less of it: %s", error)
                self._parts[part] = None
        return [rows for rows in (self._core, *(self._parts[part] for part in parts)) if rows]

    def score(self, chosen: Sequence[Rows], step: Step) -> Floats:
        """Returns the logits of the chosen rows, one part after another."""
        for rows in chosen:  # all before the first read, which waits for a GPU
            rows.program.run(step)
        return np.concatenate([self._backend.read(rows.logits)[0].copy() for rows in chosen])

    def _load(self, ids: Ids) -> Rows | None:
        if len(ids) == 0:
            return None
        if self._backend.streaming:
            self._head.rows(slice(ids[0], ids[-1] + 1)).page_in()
        gaps = np.flatnonzero(np.diff(ids) > 1) + 1
        # The core and the common part are runs of ids, which need no copy. A script's ids are scattered.
        pieces: Sequence[slice | Ids] = (
            [slice(run[0], run[-1] + 1) for run in np.split(ids, gaps)] if len(gaps) < 2 else [ids]
        )
        matrix = self._backend.matrix(*map(self._head.rows, pieces))
        logits = self._backend.buffer(1, len(ids))
        program = self._backend.program()
        program.matmul(logits, self._hidden, matrix)
        return Rows(ids, logits, program)
