"""Tells emphasis and escapes from the stars, underscores and backslashes of code, paths and globs.

A run of marks is text unless it pairs with another run. The pair must stand at the edges of words, and what
it encloses must read as prose.
"""

import re
from dataclasses import dataclass, field

from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

TAGS = {"*": "em", "_": "em", "**": "strong", "__": "strong", "~~": "s"}
RUN = re.compile(r"\*+|_+|~+")
ESCAPED = re.compile(r"(?<![\w\\:./])(?:\\\$(?=\d)|(?P<marks>(?:\\[*_`]){1,3})\w[\w ]{0,200}+(?P=marks))")

CJK = "\u2e80-\ud7ff\uf900-\ufaff\uff00-\uffef"  # which has no spaces between words
DASHES_AND_STOPS = "\u2013\u2014\u2026\u3000-\u303f\uff01-\uff0f\uff1a-\uff1f"
OPENERS = r"(\[\"'\u201c\u2018\xab\xbf\xa1"
CLOSERS = r")\]\"'\u201d\u2019\xbb.,:;!?"
WORD_START = rf"(?:(?<![^\s*_~{DASHES_AND_STOPS}])|(?<=[{OPENERS}])(?<![\w)\]$].))"  # not f(*args)
WORD_END = (
    rf"(?=(?:[{CLOSERS}]|\*\*|__|~~){{0,9}}+(?![^\s{DASHES_AND_STOPS}])"
    r"|['\u2019-][^\W\d]|\]\(http)"  # *Jaws*'s, *t*-test, and the end of a link's text
)
# Each of these is matched at the start of a run.
OPENS_SINGLE = re.compile(rf"{WORD_START}.(?=[^\W_]|[(\[`$\x80-\U0010ffff]|(?:['\"]|\*\*|__|~~)\w)")
CLOSES_SINGLE = re.compile(rf"(?<=[^\s_/\\(\[{{=+|^-]).{WORD_END}")
OPENS_DOUBLE = re.compile(
    rf"""(?: {WORD_START} | (?<=[,.:;!?=\x80-\U0010ffff-])(?<![\xb2-\u052f])
           | (?<=[{CJK}]\() | (?<=/)(?=..\w) )
         [*_~]{{2,3}}+(?![\s)\]}},;]|["'.:][.,;]?(?:\s|$))""",
    re.VERBOSE,
)
CLOSES_DOUBLE = re.compile(
    rf"""(?<=[^\s(\[{{])(?: [*_~]{{2,3}}+{WORD_END}
       # Inside a word, as in **API**s, unless it is a power or a later run closes better.
       | (?!(?<=[\w)\]])\*\*[-+(]?\d)[*~]{{2,3}}+(?![^*\n]{{0,200}}[^\s*(]\*\*(?:\s|$|[,.;](?!\w))) )""",
    re.VERBOSE,
)

C_TYPE = r"\b(?:int|char|void|float|double|bool|const|FILE|\w{1,20}_t|struct \w{1,20})"
AFTER_TYPE, ENDS_WITH_TYPE = re.compile(rf"{C_TYPE} $"), re.compile(rf"{C_TYPE}$")
ARGUMENT = re.compile(r"(?:args|argv|kw|kwargs|kwds|opts|ptr)\b")
GLOB = re.compile(r"/(?:.*[\s*]|.*/$)|\.\w+\s.*[/\\]$|[a-z].*\s.*[/\\]$", re.DOTALL)  # **/a and b/**
DUNDER = re.compile(r"[0-9a-z_]+|[0-9A-Z_]+")
CODE = re.compile(r"^[b-z](?![-.]?\w)|[;=_*{}\\/$]|\w[(\[]|\.\w\w|[.\]]\s*$(?<!\w\.)")
CODE_WORD = re.compile(r"[_/\\^]|\.[a-z]{2}")


@dataclass(eq=False)
class Run:
    """A run of marks. Pairing moves them from `marks` to `closes` and `opens`."""

    marks: str
    start: int
    end: int
    closes: list[str] = field(default_factory=list)  # innermost first, as is `opens`
    opens: list[str] = field(default_factory=list)

    def parts(self) -> list[str]:
        """Returns the marks that the run can still stand for."""
        return [self.marks[:1], self.marks[:2]] if len(self.marks) == 3 else [self.marks]

    def tokens(self) -> list[Token]:
        return [
            *(Token(f"{TAGS[mark]}_close", TAGS[mark], -1) for mark in self.closes),
            *([Token("text", "", 0, content=self.marks)] if self.marks else []),
            *(Token(f"{TAGS[mark]}_open", TAGS[mark], 1) for mark in reversed(self.opens)),
        ]


def escape(state: StateInline, silent: bool) -> bool:
    r"""Drops the backslashes of `\$5` and `\*word\*`. Any other is text, and so is a backtick after it."""
    text, start = state.src, state.pos
    if found := ESCAPED.match(text, start, state.posMax):
        content, state.pos = found[0].replace("\\", ""), found.end()
    elif text.startswith("\\`", start, state.posMax):
        content, state.pos = "\\`", start + 2
    else:
        return False
    if not silent:
        state.push("text", "", 0).content = content
    return True


def marks(state: StateInline, silent: bool) -> bool:
    if not (found := RUN.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("run", "", 0).meta["run"] = Run(found[0], *found.span())
    state.pos = found.end()
    return True


def pair_marks(state: StateInline) -> None:
    """Replaces each run by the tags that it closes and opens, and by what is left of its text."""
    waiting: list[dict[str, Run]] = [{}]  # the latest opener of each kind: outside a link, and inside
    for token in state.tokens:
        if token.type == "run":
            pair(state.src, token.meta["run"], waiting[-1])
        elif token.nesting > 0:
            waiting.append({})
        elif token.nesting < 0:
            waiting.pop()
    state.tokens[:] = [
        each for token in state.tokens for each in (token.meta["run"].tokens() if token.meta else [token])
    ]


def pair(text: str, run: Run, waiting: dict[str, Run]) -> None:
    """Closes what the run can close, or else lets it wait as an opener."""
    single = len(run.marks) == 1
    if (CLOSES_SINGLE if single else CLOSES_DOUBLE).match(text, run.start):
        innermost_first = sorted(waiting.keys() & run.parts(), key=lambda mark: (-waiting[mark].start, mark))
        for mark in innermost_first:
            if (opener := waiting.pop(mark, None)) and not is_doubtful(text, mark, opener, run):
                opener.marks, run.marks = opener.marks[len(mark) :], run.marks[len(mark) :]
                opener.opens.append(mark)
                run.closes.append(mark)
                for crossed in [each for each, later in waiting.items() if later.start > opener.start]:
                    del waiting[crossed]
    if not run.closes and (OPENS_SINGLE if single else OPENS_DOUBLE).match(text, run.start):
        waiting |= {mark: run for mark in run.parts() if mark in TAGS}


def is_doubtful(text: str, mark: str, opener: Run, closer: Run) -> bool:
    """Returns whether two runs may be those of pointers, arguments, names or globs."""
    inside = text[opener.end : closer.start]
    if GLOB.match(inside) or (mark == "__" and DUNDER.fullmatch(inside)):
        return True
    if len(inside.split(maxsplit=1)) == 1:
        return False
    if AFTER_TYPE.search(text, max(0, opener.start - 30), opener.start) or ARGUMENT.match(inside):
        return True
    if mark in ("**", "~~"):
        return False
    phrase = re.sub(r"\*\*|__|`[^`]*`", "", inside)
    edges = phrase.split()[:1] + phrase.split()[-1:]
    if ENDS_WITH_TYPE.search(inside[-30:]) or any(map(CODE_WORD.search, edges)):
        return True
    # A sentence may hold anything. A phrase holds only words, and has stars: `_id or class_` is two names.
    return inside[0].islower() and (mark != "*" or bool(CODE.search(phrase)))
