"""Tells LaTeX from the other uses of its delimiters: prices, shell variables, paths and patterns."""

import re

from markdown_it.rules_inline import StateInline

# No span passes another opener, so a flood of unmatched ones takes linear time.
DELIMITED = re.compile(
    r"""(?<!\\)(?:
        (?<!\$)\$\$(?P<display>(?:\\.|[^\\$`]){1,4000}+)\$\$(?!\$)
      | \\\[(?P<bracketed>(?:\\[^][]|[^\\`]){1,4000}+)\\\]
      | (?<!s/)(?<!['^])\\\((?P<round>(?:\\[^()]|[^\\`]){1,1000}+)\\\)
      | (?<!\$)\$(?P<inline>(?:\\.|[^\\$`\n]){1,1000}+)\$(?!\$)
    )""",
    re.VERBOSE | re.DOTALL,
)

LATEX = re.compile(r"\\[A-Za-z]|[_^]\{")  # what nothing but LaTeX has
SCRIPT = re.compile(r"[_^](?:[-+*]|\d+[-+]?|[A-Za-z])|[\w.]+\^-?\w+")  # H$_2$O, $10^3$kg
NAMES = re.compile(r"\\(?:text|math|operatorname|[mf]box|tag|begin|end|ce)[a-z]*\*?\s*\{[^{}]*\}|\\[A-Za-z]+")
SHORT_WORD = r"\b(?:a[nst]|by|i[fnst]|o[fnr]|to|vs|and|for|the)\b"
WORD = rf"(?:[^\W\d_]{{3}}|{SHORT_WORD})"
PROSE = re.compile(rf"{WORD}[,.:;]?[ ]+[^\W_]|[^\W_][,.:;]?[ ]+{WORD}")  # typesetting drops its spaces
PATTERN = re.compile(r"\.\*|\|\^|\[(?:a-z|A-Z|0-9)")  # of a regex
BRACKETED_WORD = re.compile(r"\\\[\w+\\\]|\\\((?!abc|xyz)[a-z]{3,}\\\)")  # \[1\], \(group\)
GLUED_BEFORE = re.compile(r"[0-9A-Za-z_}]")
GLUED_AFTER = re.compile(r"(?!(?:th|s)\b)[0-9A-Za-z_{(]")  # but $n$th
LONG_WORD = re.compile(r"(?<![A-Za-z_])[A-Za-z]{4,}+(?!\()")
NOT_FORMULA = re.compile(
    rf"""^[^\w(\[|<>=+\\^\x80-\U0010ffff-](?!\d) | ^_\W | ^\([a-z]{{2,}}\)  # ${{a}}, $_.Name, $(pwd)
       | ^[\W_]{{3,}}$ | ^{SHORT_WORD}$ | [/,;:]$                       # $$ or $$, $a/$
       | (?<!\.)\.[ ] | /\* | \*[*.,]                                 # a sentence's end, a glob
       | ["\#@?\u2e80-\ud7ff\uff00-\uffef]                            # quotations, CJK
       | ^(?![^$]*[=<>+]|[^$]*\w[_^]\w)                               # with no operator,
         (?: .*[\w)\]][.;]?[ ]+[\w(\[^]                               # things side by side: $a 5$
           | \w+,[ ]\d+$ | [^A-Z].*,[ ](?:[A-Z]+|\^.*)$ | \D.*,[ ]\d+$ ) # or an amount at the end: $a, 5$""",
    re.VERBOSE,
)
# $10/month, $5/US$, $5 = R$ 25
PRICE = re.compile(r"\$\d[^$]*(?:[/ ,-][A-Za-z]{3}(?![\w(]*[(=])|\b[A-Z]{2}\$|[A-Z]\$ ?\d)")


def match(text: str, start: int, end: int) -> re.Match[str] | None:
    """Returns the maths that starts at `start`, with its delimiters, unless it may be something else."""
    found = DELIMITED.match(text, start, end)
    return found if found and is_maths(found) else None


def is_maths(found: re.Match[str]) -> bool:
    text, (start, end), kind = found.string, found.span(), found.lastgroup
    latex = (written := found[kind or 0]).strip()
    if not latex or PROSE.search(NAMES.sub("=", latex)):
        return False
    if kind == "inline" and written not in (latex, f" {latex} "):  # $5 or $6
        return False
    on_own_lines = text[start - 1 : start] in "\n" and text[end : end + 1] in "\n"
    if LATEX.search(latex) or (on_own_lines and kind in ("display", "bracketed")):
        return True
    if GLUED_BEFORE.match(text[start - 1 : start]) or GLUED_AFTER.match(text, end):  # A$1+B$2, $a$b
        return bool(SCRIPT.fullmatch(written))
    if PATTERN.search(latex) or BRACKETED_WORD.fullmatch(found[0]):
        return False
    if kind in ("round", "bracketed"):
        return True
    after_amount = written != latex and text[max(0, start - 2) : start].strip().isdigit()  # 5 $ - 6 $
    return is_formula(latex) and not after_amount and not PRICE.match(text, start, end + 2)


def is_formula(latex: str) -> bool:
    """Judges what stands between dollar signs. Its only long words may be a figure's points, as in ABCD."""
    balanced = sum(map(latex.count, "([")) == sum(map(latex.count, ")]"))
    words = (word for word in LONG_WORD.findall(latex) if not word.isupper() or list(word) != sorted(word))
    return balanced and not NOT_FORMULA.search(latex) and not any(words)


def span(state: StateInline, silent: bool) -> bool:
    """Makes a `math` token, whose `content` is the LaTeX and whose `markup` has the delimiters too."""
    if not (found := match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("math", "math", 0)
        token.content, token.markup = found[found.lastgroup or 0], found[0]
        token.info = "block" if found.lastgroup in ("display", "bracketed") else "inline"
    state.pos = found.end()
    return True
