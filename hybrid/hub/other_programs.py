"""Finds the folders in which LM Studio and llama.cpp keep their downloads. They are only read."""

import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

# Before llama.cpp moved to Hugging Face's cache, it saved ORG/REPO/FILE as ORG_REPO_FILE.
FLAT_NAME = re.compile(r"([^_]+)_(.+?[-_.]gguf)_.+\.gguf", re.IGNORECASE)


def lm_studio() -> Path:
    """Returns the folder that holds ORG/REPO/FILE. LM Studio's home and that folder can both be moved."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache" / "lm-studio"]
    with suppress(OSError, ValueError):
        if pointer := (Path.home() / ".lmstudio-home-pointer").read_text("utf-8-sig").strip():
            homes.insert(0, Path(pointer))
    home = next(filter(os.path.isdir, homes), homes[0])
    with suppress(OSError, ValueError, LookupError, TypeError):
        if chosen := json.loads((home / "settings.json").read_bytes())["downloadsFolder"]:
            return Path(os.path.expanduser(chosen))
    return home / "models"


def llama_cpp() -> Path:
    if chosen := os.environ.get("LLAMA_CACHE"):
        return Path(chosen)
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches" / "llama.cpp"
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or Path.home() / ".cache", "llama.cpp")


def flat_files() -> dict[str, str | None]:
    """Maps each GGUF file in llama.cpp's folder to its repository, where the file's name tells that."""
    matches = {path.name: FLAT_NAME.fullmatch(path.name) for path in sorted(llama_cpp().glob("*.gguf"))}
    return {file: f"{match[1]}/{match[2]}" if match else None for file, match in matches.items()}
