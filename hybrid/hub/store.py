"""Keeps models in our own folder, and finds them there and in Hugging Face's cache, which we only read.

HYBRID_HOME/models/v1/hub/ORG/REPO/FILE    as the hub has it
HYBRID_HOME/models/v1/hub/ORG/REPO/resolve/REVISION/FILE    one that was asked for by its revision
HYBRID_HOME/models/v1/converted/KEY/       NAME.gguf, any mmproj-NAME.gguf, and source.json, their origin
"""

import glob
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hybrid.errors import HybridError
from hybrid.host import home, lock
from hybrid.hub.listings import choose_local
from hybrid.hub.names import HubName, is_plain, mmproj_beside, pinned, safetensors_files

log = logging.getLogger(__name__)


def root() -> Path:
    return home() / "models" / "v1"


def own_folder(repo: str) -> Path:
    return root() / "hub" / repo


def shared_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def shared_folder(repo: str) -> Path | None:
    base = shared_cache() / f"models--{repo.replace('/', '--')}"
    with suppress(OSError, ValueError):
        if is_plain(commit := (base / "refs" / "main").read_text().strip()):
            return base / "snapshots" / commit
    return None


def folders(repo: str) -> Iterator[Path]:
    yield own_folder(repo)
    if shared := shared_folder(repo):
        yield shared


def repository_of(path: Path) -> str | None:
    """Names the repository that a file was downloaded from, into our folder or Hugging Face's cache."""
    parts = path.absolute().parts
    for at, part in enumerate(parts[:-3]):
        if parts[at : at + 3] == ("models", "v1", "hub") and len(parts) > at + 5:
            return "/".join(parts[at + 3 : at + 5])
        if part.startswith("models--") and parts[at + 1] == "snapshots":
            return part.removeprefix("models--").replace("--", "/", 1)
    return None


def repositories() -> Iterator[tuple[str, Path, bool]]:
    """Yields each local repository's name and folder, and whether the folder is ours."""
    for folder in sorted((root() / "hub").glob("*/*/")):
        yield f"{folder.parent.name}/{folder.name}", folder, True
    for base in sorted(shared_cache().glob("models--*--*")):
        repo = base.name.removeprefix("models--").replace("--", "/", 1)
        if shared := shared_folder(repo):
            yield repo, shared, False


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def partial_files(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{glob.escape(path.name)}.*.partial"))


def final_name(file: str) -> str:
    """Returns the name that a download will have. Until it is whole, FILE is FILE.VERSION.partial."""
    return file.rsplit(".", 2)[0] if file.endswith(".partial") else file


def started_files(name: HubName) -> list[str]:
    """Lists the GGUF files that `name` means in our folder, if any of them is there, whole or in part."""
    return choose_local(name, {final_name(file) for file in files_in(own_folder(name.repo))})


def on_disk(name: HubName) -> Path | None:
    """Returns the first GGUF file, or the safetensors folder, of a model that is here whole."""
    for choice in reversed(name.choices()):  # so that what was pulled before an alias changed stays in use
        for folder in folders(choice.repo):
            if path := whole_gguf(choice, folder):
                return path
            if not name.file and not name.quant and has_safetensors(folder):
                return folder
    revision, file = pinned(name.file or "")
    snapshots = shared_cache() / f"models--{name.repo.replace('/', '--')}" / "snapshots"
    return (
        whole_gguf(HubName(name.repo, file), snapshots / revision)
        if revision and is_plain(revision)
        else None
    )


def whole_gguf(name: HubName, folder: Path) -> Path | None:
    chosen = [folder / file for file in choose_local(name, files_in(folder))]
    return chosen[0] if chosen and all(path.is_file() for path in chosen) else None


def has_safetensors(folder: Path) -> bool:
    """Says whether the folder holds a whole safetensors model. Other programs may fetch only part."""
    files = safetensors_files(files_in(folder))
    if folder.is_relative_to(root()) or not files:
        return bool(files)
    shards = [file for file in files if file.endswith(".safetensors")]
    count = shards[0].removesuffix(".safetensors").rpartition("-of-")[2]
    enough = len(shards) >= int(count) if count.isdecimal() else True
    return enough and {"tokenizer.json", "tokenizer_config.json"} <= set(files)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other processes from writing in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with lock(folder / ".lock"):
            yield
    except OSError as error:
        raise HybridError(
            f"cannot write to {folder}: {error.strerror}; set HYBRID_HOME to another place"
        ) from None


def conversion_folder(source: str) -> Path:
    """Returns the folder for the conversion of `source`, which is `hf://org/repo` or an absolute path."""
    return root() / "converted" / hashlib.sha256(os.fsencode(source)).hexdigest()[:16]


def conversions() -> Iterator[tuple[str, Path]]:
    """Yields the source and the GGUF file of each conversion."""
    for path in sorted((root() / "converted").glob("*/*.gguf")):
        if path.name.startswith("mmproj-") and path.with_name(path.name.removeprefix("mmproj-")).exists():
            continue
        with suppress(OSError, ValueError, LookupError):
            yield json.loads(path.with_name("source.json").read_bytes())["source"], path


def has_vision_config(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return "vision_config" in json.loads((folder / "config.json").read_bytes())
    return False


def converted(folder: Path, source: str, images: bool = False) -> Path:
    """Returns a safetensors model's GGUF file, converting it again only if one of its files has changed.

    With `images`, its vision encoder is converted too, also beside an earlier conversion that has none.
    """
    out = conversion_folder(source) / f"{Path(source).name}.gguf"
    inputs = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors", ".jinja"))
    stamps = {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in inputs if path.exists()}
    record, expected = out.with_name("source.json"), json.dumps({"source": source, "files": stamps}).encode()

    def is_current() -> bool:
        return out.exists() and record.exists() and record.read_bytes() == expected

    if not is_current():
        from hybrid.convert import convert

        with locked(out.parent):
            if not is_current():
                for leftover in out.parent.glob(".*.partial"):
                    leftover.unlink()
                mmproj_beside(out).unlink(missing_ok=True)
                convert(folder, out, name=out.stem)
                record.write_bytes(expected)
    if images and not mmproj_beside(out).exists() and has_vision_config(folder):
        from hybrid.convert import convert_mmproj

        try:
            with locked(out.parent):
                if not mmproj_beside(out).exists():
                    convert_mmproj(folder, mmproj_beside(out), name=out.stem)
        except HybridError as error:  # a full or read-only store still serves text
            log.warning("the model's vision encoder is left out: %s", error)
    return out
