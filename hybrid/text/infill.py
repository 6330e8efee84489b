"""Builds fill-in-the-middle prompts from a file's own tokens, and declares the limits that editors set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hybrid.errors import RequestError
from hybrid.request import Request
from hybrid.text.tokenizer import Tokenizer, check_length, check_text

# Each role's keys under `tokenizer.ggml`, then its token texts in files that have no such key.
ROLES = {
    "prefix": (("fim_pre", "prefix"), ("<|fim_prefix|>", "<fim_prefix>", "<｜fim▁begin｜>")),  # noqa: RUF001
    "suffix": (("fim_suf", "suffix"), ("<|fim_suffix|>", "<fim_suffix>", "<｜fim▁hole｜>")),  # noqa: RUF001
    "middle": (("fim_mid", "middle"), ("<|fim_middle|>", "<fim_middle>", "<｜fim▁end｜>")),  # noqa: RUF001
    "padding": (("fim_pad",), ("<|fim_pad|>", "<fim_pad>")),
    "repository": (("fim_rep",), ("<|repo_name|>", "<reponame>")),
    "file": (("fim_sep",), ("<|file_sep|>", "<file_sep>")),
}


@dataclass(frozen=True)
class InfillRequest(Request):
    """A request for a raw continuation that also ends by its lines."""

    min_indent: int = 0  # it ends before a later line with less white space than this in front
    max_seconds: float | None = None  # it ends after this long, once its first line is whole


def infill_tokens(metadata: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, int]:
    """Returns the id of each role's token, for the roles that the model has."""
    ids, whole = {}, tokenizer.markup | tokenizer.control
    for role, (keys, texts) in ROLES.items():
        found = [*(metadata.get(f"tokenizer.ggml.{key}_token_id") for key in keys), *map(whole.get, texts)]
        if tokens := [token for token in found if isinstance(token, int) and 0 <= token < tokenizer.size]:
            ids[role] = tokens[0]
    return ids


class Infill:
    """Lays out the text around a gap as the model was trained to see it. `field` is blamed for errors."""

    def __init__(
        self, metadata: Mapping[str, Any], tokenizer: Tokenizer, context_length: int, field: str
    ) -> None:
        self._tokenizer, self._context_length, self._field = tokenizer, context_length, field
        self._ids = infill_tokens(metadata, tokenizer)
        if not {"prefix", "suffix", "middle"} <= self._ids.keys():
            raise RequestError.at(
                field, "needs fill-in-the-middle tokens, such as <|fim_prefix|>, which this model lacks"
            )

    def apply(
        self, request: Request, prefix: str, suffix: str, files: Sequence[tuple[str, str]] = ()
    ) -> Request:
        """Returns the request with the prompt for a gap. `files` holds other files' names and texts."""
        check_length("".join([prefix, suffix, *(name + text for name, text in files)]), self._context_length)
        tokenizer, parts = self._tokenizer, list[tuple[str, str]]()
        if files:  # the layout of Qwen2.5-Coder's repositories, in which the file being edited comes last
            parts = [("repository", "project\n")] if "repository" in self._ids else []
            parts += [*(("file", f"{name}\n{text}") for name, text in files), ("file", "filename\n")]
        tokens = list(tokenizer.start_tokens)
        for role, text in [*parts, ("prefix", prefix), ("suffix", suffix), ("middle", "")]:
            check_text(text, self._field)
            tokens += [self._ids[role]] if role in self._ids else tokenizer.encode("\n\n")
            tokens += tokenizer.encode(text, special=False)
        return replace(request, prompt=tokens)
