"""Rewrites a JSON schema's regular expressions for llguidance, which has no look-around."""

import re

ATOM = re.compile(r"(?s)\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.")
DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[-+]([01]\d|2[0-3]):[0-5]\d)"
LABEL = r"[a-zA-Z\d]([-a-zA-Z\d]*[a-zA-Z\d])?"
LOCAL = r"[-\w!#$%&'*+/=?^`{|}~]+"
OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# llguidance applies its own formats only inside JSON's quotes. These are for bare text.
STRING_FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": r"P(\d+W|(\d+[YMD]){1,3}|(\d+[YMD]){0,3}T(\d+[HMS]){1,3})",
    "uuid": r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}",
    "hostname": rf"{LABEL}(\.{LABEL})*",
    "email": rf"{LOCAL}(\.{LOCAL})*@{LABEL}(\.{LABEL})*",
    "ipv4": rf"{OCTET}(\.{OCTET}){{3}}",
    "uri": r"[a-zA-Z][-+.a-zA-Z\d]*:([-\w.~:/?#\[\]@!$&'()*+,;=]|%[\da-fA-F]{2})*",
}


def nested_atoms(pattern: str) -> list[tuple[str, int]]:
    """Splits a pattern into atoms, each with the number of groups that it is in or is a bracket of."""
    atoms, depth = [], 0
    for atom in ATOM.findall(pattern):
        depth += atom[0] == "("
        atoms.append((atom, depth))
        depth -= atom == ")"
    return atoms


def without_assertions(pattern: str) -> str:
    """Removes look-around and word boundaries. The result matches all that the pattern does, and more."""
    kept, skipping = [], 0
    for atom, depth in nested_atoms(pattern):
        if not skipping and atom.startswith("(?"):
            skipping = depth
        if not skipping and atom not in (r"\b", r"\B"):
            kept.append(atom)
        if atom == ")" and depth == skipping:
            skipping = 0
    return "".join(kept)


def whole_match(pattern: str) -> str | None:
    """Turns a pattern that is searched for into one that matches the whole text. None if it cannot."""
    branches: list[list[str]] = [[]]
    for atom, depth in nested_atoms(pattern):
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    wholes = []
    for atoms in branches:
        atoms = atoms[1:] if atoms[:1] == ["^"] else ["(?s:.*)", *atoms]
        atoms = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, "(?s:.*)"]
        if {"^", "$", r"\A", r"\z"} & set(atoms):
            return None
        wholes.append(f"({''.join(atoms)})")
    return "|".join(wholes)
