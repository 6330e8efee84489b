"""Reads JSON as models write it, mending only the slips that have one reading.

Those are Python's quotes, constants and tuples, bare keys, raw line breaks, a comma before a closing
bracket, and quotes or backslashes that can only be part of a string.
"""

import json
import math
import re
from collections.abc import Iterator
from itertools import accumulate

MAX_DEPTH = 100
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
CONSTANTS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
NESTING = {"{": 1, "[": 1, "(": 1, "}": -1, "]": -1, ")": -1}

# A quote that no punctuation follows cannot end its string, so the model forgot to escape it.
DOUBLE = r'"(?:[^"\\]++|\\.|"(?!\s*(?:[,:}\]]|\Z)))*+"'
SIMPLE = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
WORD = r"""[^\s"'{}\[\](),:]+"""
TOKENS = [re.compile(rf"(?s){strings}|{WORD}|\S") for strings in (SIMPLE, f"{DOUBLE}|{SIMPLE}")]
QUOTED_COMMA = re.compile(r'[ (]", ?"|", ?"[ .)]')  # beside bare quotes, this may be code in one string
ESCAPE = re.compile(r'(?s)\\u[0-9a-fA-F]{4}|\\.|"')


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def read(text: str) -> str | None:
    """Rewrites one value as valid JSON, keeping its numbers' digits. None if it has no certain reading."""
    for pattern in TOKENS:
        tokens = pattern.findall(text)
        if max(accumulate(NESTING.get(token, 0) for token in tokens), default=0) > MAX_DEPTH:
            return None
        if pattern is not TOKENS[0] and QUOTED_COMMA.search(text):
            return None
        try:
            result = "".join(rewrite(tokens))
            json.loads(result)
        except ValueError:
            continue
        return result
    return None


def rewrite(tokens: list[str]) -> Iterator[str]:
    commas = [False]  # for each open bracket, whether it has had one
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        commas[-1] |= token == ","
        if token in NESTING:
            if token == ")" and before != "(" and not commas[-1]:
                raise ValueError("round brackets that may only group")
            if NESTING[token] == 1:
                commas.append(False)
            elif len(commas) > 1:
                commas.pop()
            yield {"(": "[", ")": "]"}.get(token, token)
        elif token in (",", ":"):
            trailing = token == "," and NESTING.get(after) == -1 and NESTING.get(before) != 1
            yield "" if trailing else f"{token} "
        elif NESTING.get(after, -1) == 1 or after not in ("", ",", ":", *NESTING):
            raise ValueError("two values with nothing between them")
        elif token[0] in "\"'":
            yield quoted(string(token))
        elif after == ":" and re.fullmatch(r"[\w$-]+", token):
            yield quoted(token)
        elif token in CONSTANTS or (NUMBER.fullmatch(token) and math.isfinite(float(token))):
            yield CONSTANTS.get(token, token)
        else:
            raise ValueError("a bare word")


def string(token: str) -> str:
    """Decodes a string in either kind of quotes. Raises ValueError if it has two readings."""
    quote, body = token[0], token[1:-1]
    marks = ESCAPE.findall(body)
    unknown = {mark for mark in marks if len(mark) == 2 and mark[1] not in f'"\\/bfnrt{quote}'}
    # Beside a backslash that was not doubled, \n may be a line break or the start of a folder's name.
    if unknown and (quote == "'" or any(mark[1:] in tuple("\\bfnrt'") for mark in marks)):
        raise ValueError("escapes of two kinds")
    # An odd quote suggests that the string was cut short, and `" "` or `" key: "` that a comma is missing.
    bare = quote == '"' and marks.count('"')
    if len(token) < 2 or bare % 2 or (bare and re.search(r'(?<!\\)"(\s+\w+:)?\s*"(?!\Z)', body)):
        raise ValueError("a string with no certain end")
    escaped = {'"': '\\"', "\\'": "'"} | {mark: "\\" + mark for mark in unknown}
    text: str = json.loads(f'"{ESCAPE.sub(lambda mark: escaped.get(mark[0], mark[0]), body)}"', strict=False)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def members(text: str) -> tuple[dict[str, str], str] | None:
    """Splits an object, from after its opening brace, into its values as JSON and the text that follows it.

    The closing brace may be missing. None if the object has no certain reading.
    """
    for pattern in TOKENS:
        depth, rest = 0, ""
        groups: list[list[re.Match[str]]] = [[]]
        for token in pattern.finditer(text):
            depth += NESTING.get(token[0], 0)
            if depth < 0:
                rest = text[token.end() :]
                break
            if token[0] == "," and not depth:
                groups.append([])
            else:
                groups[-1].append(token)
        pairs = [pair for group in groups if group and (pair := member(group))]
        if len(dict(pairs)) == sum(map(bool, groups)):
            return dict(pairs), rest
    return None


class Attempts:
    """Rations the closing tags at which an object is read afresh, so that the time stays linear.

    Tags inside double quotes have a ration of their own, so valid JSON is always read at its true end.
    """

    def __init__(self) -> None:
        self._left, self._quotes, self._counted = [8, 8], 0, 0

    @property
    def spent(self) -> bool:
        return self._left[0] < 0

    def allow(self, text: str) -> bool:
        """Returns whether to read `text`, which is the object up to its next tag."""
        self._quotes += ESCAPE.findall(text, self._counted).count('"')
        self._counted = len(text)
        self._left[self._quotes % 2] -= 1
        return self._left[self._quotes % 2] >= 0


def member(tokens: list[re.Match[str]]) -> tuple[str, str] | None:
    if len(tokens) < 3:
        return None
    text = tokens[2].string[tokens[2].start() : tokens[-1].end()]
    key = read(f"{{{tokens[0][0]} {tokens[1][0]} 0}}")
    value = read(text) or (quoted(text) if re.fullmatch(WORD, text) else None)
    return (next(iter(json.loads(key))), value) if key and value else None
