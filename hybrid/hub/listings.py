"""Remembers which GGUF files a repository has offered, so that a tag always means the same file.

What a tag means depends on the repository's other files: `Compact` is `M-I-Compact.gguf` only if there is no
`M-Compact.gguf`. The files that happen to be on this machine cannot settle that.

HYBRID_HOME/models/v1/listings/ORG/REPO.json    {"version": 1, "listings": [[FILE, ...], ...]}, oldest first
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from hybrid.host import home
from hybrid.hub import names
from hybrid.hub.names import HubName

VERSION = 1


def path_of(repo: str) -> Path:
    return home() / "models" / "v1" / "listings" / f"{repo}.json"


def read(repo: str) -> list[list[str]]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if (saved := json.loads(path_of(repo).read_bytes()))["version"] == VERSION:
            return [[*map(str, listing)] for listing in saved["listings"]]
    return []


def remember(repo: str, files: Collection[str]) -> None:
    """Adds a listing, if it is new. The caller holds the lock of the repository's folder."""
    listings, path = read(repo), path_of(repo)
    if (models := names.models_among(files)) and models not in listings:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps({"version": VERSION, "listings": [*listings, models]}))
        draft.replace(path)


def choose_local(name: HubName, local: Collection[str]) -> list[str]:
    """Lists the files that `name` means, if any of them is among these local files of its repository."""
    if not name.quant:
        meanings = [names.choose(name, local)]
    else:
        listings = read(name.repo)
        unlisted = set(names.models_among(local)).difference(*listings)
        if not names.quant_of(f"{name.quant}.gguf"):  # such a tag may be only the end of a file's own tag
            known = names.words(name.repo) | names.words(name.quant)
            unlisted = {file for file in unlisted if names.words(file) <= known}
        meanings = [names.choose(name, files) for files in [*listings, unlisted]]
    return next((files for files in meanings if not set(files).isdisjoint(local)), [])
