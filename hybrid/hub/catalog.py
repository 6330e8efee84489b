"""Lists the models on this machine, and removes those in our own folder."""

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hybrid.errors import HybridError, NotFoundError, UsageError
from hybrid.hub import aliases, names, ollama, other_programs, store
from hybrid.hub.companions import find_mmproj
from hybrid.hub.listings import choose_local
from hybrid.hub.names import HubName
from hybrid.modelfile.header import read_model, split_names
from hybrid.settings import Settings

DEMO = Path(__file__).parents[1] / "data" / "demo.gguf"


@dataclass(frozen=True)
class LocalModel:
    name: str  # a form of MODEL that needs no network
    path: Path
    size: int  # on disk: all split files, MTP head and mmproj, or a safetensors model and its conversion
    source: str  # built-in, file, or the program that downloaded it
    vision: bool = False  # whether it has a vision encoder


def size_of(*paths: Path) -> int:
    files = (file for path in paths for file in (path, *path.rglob("*")))
    return sum(file.stat().st_size for file in files if file.is_file())


def local_models() -> list[LocalModel]:
    return [with_vision(model) for model in text_models()]


def with_vision(model: LocalModel) -> LocalModel:
    if model.path.is_dir():
        return replace(model, vision=store.has_vision_config(model.path))
    with suppress(HybridError, OSError):
        file = read_model(model.path)
        if vision := find_mmproj(file, Settings()):
            extra = 0 if vision.file is file else size_of(*vision.file.paths)
            return replace(model, size=model.size + extra, vision=True)
    return model


def text_models() -> list[LocalModel]:
    """Lists the models without reading their headers, and so without their vision encoders."""
    found = [LocalModel("demo", DEMO, size_of(DEMO), "built-in")]
    for copy in store.copies():
        with suppress(OSError):
            found += repository_models(copy)
    loose = [file for file, repo in other_programs.flat_files().items() if not repo]
    found += (
        file_model(other_programs.llama_cpp() / file, "llama.cpp") for file in names.models_among(loose)
    )
    found += (file_model(path, "file") for path in store.added())
    for source, path in store.conversions():
        if not source.startswith("hf://"):
            name = source if Path(source).is_dir() else str(path)
            found.append(LocalModel(name, path, size_of(path), "hybrid"))
    found += (LocalModel(name, path, size_of(path), "ollama") for name, path in ollama.models())
    first: dict[str, LocalModel] = {}
    for model in found:
        first.setdefault(model.name, model)
    return list(first.values())


def file_model(path: Path, source: str) -> LocalModel:
    return LocalModel(str(path), path, size_of(*map(path.with_name, split_names(path.name))), source)


def repository_models(copy: store.Copy) -> Iterator[LocalModel]:
    repo, files = copy.repo, copy.files()
    for file in names.models_among(files):
        if set(parts := split_names(file)) <= set(files):
            path, short = copy.path(file), HubName(repo, quant=names.quant_of(file))
            name = str(short if short.quant and choose_local(short, files) == parts else HubName(repo, file))
            name = name if re.fullmatch(names.REPO, repo, re.ASCII) else str(path)  # a folder made by hand
            size = size_of(*(copy.path(part) for part in [*parts, names.choose_head(file, files)] if part))
            yield LocalModel(alias_of(repo, path) or name, path, size, copy.source)
    if store.has_safetensors(copy) and (copy.source == "hybrid" or is_language_model(copy.folder)):
        name, sources = str(HubName(repo)), map(copy.path, names.safetensors_files(files))
        yield LocalModel(name, copy.folder, size_of(*sources, store.conversion_folder(name)), copy.source)


def folder_models(folder: Path) -> dict[str, Path]:
    """Finds the GGUF and safetensors models under a folder. Each has its file's name, or else its path."""
    files = [file for file in store.files_in(folder) if not re.search(r"(^|/)\.", file)]
    configs = (folder / file for file in files if file.rpartition("/")[2] == "config.json")
    paths = [folder / file for file in names.models_among(files)]
    paths += (
        c.parent for c in configs if any(c.parent.glob("*.safetensors")) and is_language_model(c.parent)
    )

    def bare(name: str) -> str:
        return re.sub(rf"(?i){names.SHARD}\.gguf$", "", name)

    counts = Counter(bare(path.name) for path in paths)
    return {
        bare(path.name) if counts[bare(path.name)] == 1 else path.relative_to(folder).as_posix(): path
        for path in sorted(paths)
    }


def alias_of(repo: str, path: Path) -> str | None:
    """Returns the shortest alias that leads to this file."""
    for alias in aliases.spellings(repo, names.quant_of(path.name)):
        if (name := names.parse(alias)) and store.on_disk(name) == path:
            return alias
    return None


def is_language_model(folder: Path) -> bool:
    """Says whether we convert this kind of safetensors model. Hugging Face's cache holds every kind."""
    from hybrid.convert.metadata import ARCHITECTURES

    with suppress(ValueError, LookupError, TypeError, AttributeError):
        kind = json.loads((folder / "config.json").read_bytes())["model_type"]
        return kind.removesuffix("_text") in ARCHITECTURES
    return False


def unfinished() -> dict[str, int]:
    """Returns the bytes so far of each interrupted or running download, by its name as a MODEL."""
    sizes: Counter[str] = Counter()
    for copy in store.copies():
        for partial in copy.folder.rglob("*.partial") if copy.source == "hybrid" else ():
            file = split_names(store.final_name(partial.relative_to(copy.folder).as_posix()))[0]
            name = HubName(copy.repo, file if file.lower().endswith(".gguf") else None)
            sizes[str(name)] += size_of(partial)
    return dict(sizes)


def available_locally(most: int = 8) -> str:
    found = [model.name for model in text_models()]
    more = f" and {len(found) - most} more (`hybrid list`)" if len(found) > most else ""
    return f"available locally: {', '.join(found[:most])}{more}"


def remove(model: str) -> int:
    """Deletes what we downloaded or converted for `model`, finished or not. Returns the bytes freed."""
    model, root = names.on_hub(model), store.root().resolve()
    targets = [
        path for path in own_files(model) if path.exists() and path.parent.resolve().is_relative_to(root)
    ]
    if not targets:
        if model == "demo" or os.path.exists(os.path.expanduser(model)) or is_foreign(model):
            raise UsageError(f"{model} is left alone: only what hybrid keeps under {store.root()} is removed")
        raise NotFoundError(f"{model} has not been downloaded or converted; {available_locally()}")
    freed = size_of(*(path for path in targets if not path.is_symlink()))
    try:
        for path in targets:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    except OSError as error:
        raise HybridError(f"cannot remove {error.filename}: {error.strerror}") from None
    return freed


def is_foreign(model: str) -> bool:
    if model.startswith(ollama.SCHEME):
        return True
    return (name := names.parse(model)) is not None and store.on_disk(name) is not None


def own_files(model: str) -> list[Path]:
    path = Path(os.path.expanduser(model)).absolute()
    name = None if path.exists() else names.parse(model)
    if name is None:
        if path.is_file():
            return [store.added_record(path), *with_companions(path.parent, split_names(path.name))]
        return [store.added_record(path), store.conversion_folder(str(path.resolve()))]
    name = next((each for each in name.choices()[::-1] if store.started_files(each)), name)
    folder = store.own_folder(name.repo)
    if not name.file and not name.quant:
        return [folder, store.conversion_folder(str(name))]
    return with_companions(folder, store.started_files(name))


def with_companions(folder: Path, files: list[str]) -> list[Path]:
    """Lists the files and their unfinished parts, with each mmproj and MTP head that no other model uses."""
    ours = folder.resolve().is_relative_to(store.root().resolve())
    present = {store.final_name(file) for file in store.files_in(folder)} if ours else set()
    if names.models_among(files) and present & set(files):
        others = names.models_among(present - set(files))
        kept = {
            choose(model, present) for model in others for choose in (names.choose_mmproj, names.choose_head)
        }
        companions = [*names.mmprojs_among(present), names.choose_head(files[0], present)]
        files = [*files, *(file for file in companions if file and file not in kept)]
    return [each for file in files for each in (folder / file, *store.partial_files(folder / file))]
