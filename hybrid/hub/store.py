"""Keeps models in our own folder, and finds them there and in other programs' folders, which we only read.

HYBRID_HOME/models/v1/hub/ORG/REPO/FILE    as the hub has it
HYBRID_HOME/models/v1/hub/ORG/REPO/resolve/REVISION/FILE    one that was asked for by its revision
HYBRID_HOME/models/v1/converted/KEY/       NAME.gguf, any mmproj-NAME.gguf, and source.json, their origin
HYBRID_HOME/models/v1/added/KEY            the path of a GGUF file elsewhere, which `pull` has put on the list
"""

import fnmatch
import glob
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hybrid.errors import HybridError
from hybrid.host import home, lock
from hybrid.hub import other_programs
from hybrid.hub.listings import choose_local
from hybrid.hub.names import ADAPTER_CONFIG, HubName, is_plain, mmproj_beside, pinned, safetensors_files
from hybrid.modelfile.header import split_names

log = logging.getLogger(__name__)


def root() -> Path:
    return home() / "models" / "v1"


def own_folder(repo: str) -> Path:
    return root() / "hub" / repo


def shared_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


@dataclass(frozen=True)
class Copy:
    """What one program has downloaded of a repository."""

    repo: str
    folder: Path
    source: str  # the program: hybrid, huggingface, lmstudio or llama.cpp
    prefix: str = ""  # of its files' names, in a folder that it shares with other repositories

    def files(self) -> list[str]:
        if not self.prefix:
            return files_in(self.folder)
        return [
            path.name.removeprefix(self.prefix) for path in self.folder.glob(glob.escape(self.prefix) + "*")
        ]

    def path(self, file: str) -> Path:
        return self.folder / (self.prefix + file.replace("/", "_") if self.prefix else file)


def copies(pattern: str = "*/*") -> Iterator[Copy]:
    """Yields the local copies of one repository, or of all. Ours come first."""
    for folder in sorted((root() / "hub").glob(f"{pattern}/")):
        yield Copy(f"{folder.parent.name}/{folder.name}", folder, "hybrid")
    for cache, source in ((shared_cache(), "huggingface"), (other_programs.llama_cpp(), "llama.cpp")):
        for base in sorted(cache.glob(f"models--{pattern.replace('/', '--')}")):
            with suppress(OSError, ValueError):
                if is_plain(commit := (base / "refs" / "main").read_text().strip()):
                    repo = base.name.removeprefix("models--").replace("--", "/", 1)
                    yield Copy(repo, base / "snapshots" / commit, source)
    for folder in sorted(other_programs.lm_studio().glob(f"{pattern}/")):
        yield Copy(f"{folder.parent.name}/{folder.name}", folder, "lmstudio")
    for repo in fnmatch.filter(dict.fromkeys(filter(None, other_programs.flat_files().values())), pattern):
        yield Copy(repo, other_programs.llama_cpp(), "llama.cpp", repo.replace("/", "_") + "_")


def folders(repo: str) -> Iterator[Path]:
    """Yields the folders that hold this repository's files and no others."""
    return (copy.folder for copy in copies(repo) if not copy.prefix)


def repository_of(path: Path) -> str | None:
    """Names the repository that a file was downloaded from, into our folder or Hugging Face's cache."""
    parts = path.absolute().parts
    for at, part in enumerate(parts[:-3]):
        if parts[at : at + 3] == ("models", "v1", "hub") and len(parts) > at + 5:
            return "/".join(parts[at + 3 : at + 5])
        if part.startswith("models--") and parts[at + 1] == "snapshots":
            return part.removeprefix("models--").replace("--", "/", 1)
    return None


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
    for choice in name.local_choices():
        for copy in copies(choice.repo):
            if path := whole_gguf(choice, copy):
                return path
            if not name.file and not name.quant and has_safetensors(copy):
                return copy.folder
    revision, file = pinned(name.file or "")
    if not revision or not is_plain(revision):
        return None
    snapshot = shared_cache() / f"models--{name.repo.replace('/', '--')}" / "snapshots" / revision
    return whole_gguf(HubName(name.repo, file), Copy(name.repo, snapshot, "huggingface"))


def whole_gguf(name: HubName, copy: Copy) -> Path | None:
    chosen = [copy.path(file) for file in choose_local(name, copy.files())]
    return chosen[0] if chosen and all(path.is_file() for path in chosen) else None


def has_safetensors(copy: Copy) -> bool:
    """Says whether the copy is a whole safetensors model. Other programs may fetch only part of one."""
    files = safetensors_files(copy.files()) if copy.source != "lmstudio" else []  # LM Studio's are for MLX
    if copy.source == "hybrid" or "config.json" not in files:
        return bool(files)
    shards = [file for file in files if file.startswith("model") and file.endswith(".safetensors")]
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
    return root() / "converted" / key_of(source)


def key_of(source: str | Path) -> str:
    return hashlib.sha256(os.fsencode(source)).hexdigest()[:16]


def added_record(path: Path) -> Path:
    return root() / "added" / key_of(path.resolve().parent / split_names(path.resolve().name)[0])


def add(path: Path) -> None:
    """Puts a GGUF file on the list of models. The file stays where it is."""
    with locked((record := added_record(path)).parent):
        record.write_bytes(os.fsencode(os.path.abspath(path)))


def added() -> list[Path]:
    paths = (Path(os.fsdecode(record.read_bytes())) for record in (root() / "added").glob("[!.]*"))
    return sorted(filter(os.path.isfile, paths))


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


def stamps(folder: Path) -> dict[str, list[int]]:
    inputs = sorted(path for path in folder.iterdir() if path.suffix in (".json", ".safetensors", ".jinja"))
    return {path.name: [path.stat().st_size, path.stat().st_mtime_ns] for path in inputs if path.exists()}


def converted(folder: Path, source: str, images: bool = False, base: Path | None = None) -> Path:
    """Returns a safetensors model's GGUF file, converting it again only if one of its files has changed.

    With `images`, its vision encoder is converted too, also beside an earlier conversion that has none.
    A LoRA adapter is merged into `base`.
    """
    out = conversion_folder(source) / f"{Path(source).name}.gguf"
    origin: dict[str, object] = {"source": source, "files": stamps(folder)}
    if (folder / ADAPTER_CONFIG).exists():  # so a conversion by 0.1, which left the adapter out, is stale
        origin["base"] = base and [str(base.resolve()), stamps(base)]
    record, expected = out.with_name("source.json"), json.dumps(origin).encode()

    def is_current() -> bool:
        return out.exists() and record.exists() and record.read_bytes() == expected

    if not is_current():
        from hybrid.convert import convert

        with locked(out.parent):
            if not is_current():
                for leftover in out.parent.glob(".*.partial"):
                    leftover.unlink()
                mmproj_beside(out).unlink(missing_ok=True)
                convert(folder, out, name=out.stem, base=base)
                record.write_bytes(expected)
    if images and not mmproj_beside(out).exists() and has_vision_config(base or folder):
        from hybrid.convert import convert_mmproj

        try:
            with locked(out.parent):
                if not mmproj_beside(out).exists():
                    convert_mmproj(folder, mmproj_beside(out), name=out.stem, base=base)
        except HybridError as error:  # a full or read-only store still serves text
            log.warning("the model's vision encoder is left out: %s", error)
    return out
