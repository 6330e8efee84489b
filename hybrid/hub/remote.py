"""Decides which of the hub's files a name means, checks their headers, and downloads them."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants

from hybrid import host
from hybrid.errors import BackendError, HybridError, ModelError, NetworkError, NotFoundError
from hybrid.hub import download, listings, names, store
from hybrid.hub.catalog import available_locally
from hybrid.hub.companions import find_mmproj, head_near, takes_images
from hybrid.hub.download import RemoteFile
from hybrid.hub.fit import check_fit
from hybrid.hub.names import HubName
from hybrid.modelfile.header import UnknownFormatError, read_gguf, read_model
from hybrid.modelfile.pre_tokenizers import pre_tokenizer_name
from hybrid.models.registry import HYBRIDS, is_head_file
from hybrid.models.weights import read_weights
from hybrid.settings import Settings

log = logging.getLogger(__name__)

SMALL = 4 << 20  # bytes; a model this small downloads as fast as its header, so that is not checked first
Chooser = Callable[[str, Collection[str]], str | None]


def forbids_downloads(offline: bool) -> str | None:
    """Names what forbids downloads, if anything does."""
    return "--offline" if offline else "HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else None


@contextmanager
def online(name: HubName, offline: bool) -> Iterator[None]:
    """Guards a download: refuses it when offline, and says what else there is when it fails."""
    if cause := forbids_downloads(offline):
        raise NetworkError(
            f"{name.alias or name} is not on this machine, and {cause} forbids downloading it; "
            + available_locally()
        )
    try:
        yield
    except NetworkError as error:
        message = str(error)
        if name.alias:  # so the name is right
            message = message.replace(download.CHECK_THE_NAME, "") + (
                "; set HF_ENDPOINT to a mirror of the hub, give the path of a local GGUF file, "
                "or pull the model with Ollama and run it as ollama://NAME"
            )
        raise NetworkError(f"{message}; {available_locally()}") from None


def listing_for(name: HubName) -> list[str]:
    """Lists the repository's files. A file that is named does not depend on the list."""
    if not name.file:
        return download.list_files(name.repo)
    with suppress(NetworkError):
        return [] if names.pinned(name.file)[0] else download.list_files(name.repo)
    return []


def wanted(name: HubName, files: list[str], gguf: bool) -> list[str]:
    """Lists the files to download: a GGUF model's if there is one, or else a safetensors model's."""
    chosen = names.choose(name, files) if gguf else []
    if not chosen and not name.quant:
        chosen = names.safetensors_files(files)
    if not chosen and not gguf:
        raise NotFoundError(f"{name.repo} has no safetensors model")
    if not chosen:
        raise names.no_match(name, files)
    return chosen


def locate(name: HubName, gguf: bool = True) -> tuple[str, dict[str, RemoteFile], list[str]]:
    """Returns the repository that has the model, the model's files, all of one revision, and all its files.

    Of an alias's repositories, one with a download under way comes first.
    """
    choices, failure = sorted(name.choices(), key=lambda each: not store.started_files(each)), None
    for choice in choices:
        try:
            found = download.locate_all(choice.repo, wanted(choice, listing := listing_for(choice), gguf))
        except (NetworkError, NotFoundError) as error:
            if choice is choices[-1] or isinstance(error, download.UnreachableError):
                raise
            failure = str(error).replace(download.CHECK_THE_NAME, "")
            continue
        if failure:
            log.warning("taking %s instead: %s", choice.repo, failure)
        break
    return choice.repo, found, listing


def fetch(name: HubName, offline: bool, gguf: bool = True, fit: Settings | None = None) -> Path:
    """Downloads a model that we can run, and returns its first GGUF file or its safetensors folder."""
    with online(name, offline):
        repo, files, listing = locate(name, gguf)
        folder = store.own_folder(repo)
        size, safetensors = sum(file.size for file in files.values()), names.is_safetensors(files)
        if "config.json" in files:
            check_config(str(name), files["config.json"])
            # A smaller model surely fits, and checking its headers would download the tokenizer twice.
            if fit and size > host.available() // 2:
                check_headers(files, fit)
        elif size > SMALL and not safetensors and not store.started_files(replace(name, repo=repo)):
            check_headers(files, fit)
        with store.locked(folder):
            listings.remember(repo, listing)
        download.fetch_all(files, folder)
    return folder if safetensors else folder / next(iter(files))


def check_config(label: str, config: RemoteFile) -> None:
    """Refuses a safetensors model that we cannot convert, before its weights are downloaded."""
    from hybrid import convert

    with host.scratch_folder() as scratch:
        download.fetch(config, Path(scratch, "config.json"))
        convert.check_config(Path(scratch), label)


def check_headers(files: dict[str, RemoteFile], fit: Settings | None) -> None:
    """Refuses a model that we cannot run, or that does not fit, before its weights are downloaded."""
    from hybrid.convert import preview

    first, safetensors = next(iter(files)), "config.json" in files
    label = files[first].label.removesuffix(f"/{first}" * safetensors)
    with host.scratch_folder() as scratch:
        for file, remote in files.items():
            download.fetch_start(remote, Path(scratch, file), has_header)
        path = Path(scratch, "model" if safetensors else first)
        try:
            model = preview(Path(scratch), path, None) if safetensors else read_model(path)
            if not is_head_file(model):
                weights = read_weights(model, fit.pooling if fit else None)
                pre_tokenizer_name(weights.file.metadata)
                if fit:
                    check_fit(weights, fit)
        except (ModelError, BackendError) as error:
            reason = str(error).removeprefix(f"{path}: ").replace(scratch, "")
            kind = BackendError if isinstance(error, BackendError) else ModelError
            hint = "; `hybrid pull --force` downloads it for another machine" * (kind is BackendError)
            raise kind(f"{label} cannot be run, so it was not downloaded: {reason}{hint}") from None


def fetch_companions(model: Path, images: bool) -> None:
    """Downloads what a GGUF model lacks and its repository has: an MTP head, and with `images` an mmproj."""
    if model.is_dir() or not (repo := store.repository_of(model)):
        return
    folder = next((each for each in store.folders(repo) if model.is_relative_to(each)), model.parent)
    for what, choose in missing_companions(model, images):
        try:
            if file := choose(model.relative_to(folder).as_posix(), download.list_files(repo)):
                download.fetch_all(download.locate_all(repo, [file]), store.own_folder(repo))
        except HybridError as error:  # the model still runs
            log.warning("the %s was not downloaded, and `hybrid pull` tries again: %s", what, error)


def missing_companions(model: Path, images: bool, head: bool = True) -> Iterator[tuple[str, Chooser]]:
    """Yields each wanted companion that the model lacks: its name, and the function that picks its file."""
    with suppress(HybridError):  # loading reports a damaged model
        file = read_model(model)
        if images and takes_images(file) and not find_mmproj(file, Settings()):
            yield "vision encoder", names.choose_mmproj
        c = read_weights(file).config
        if head and c.architecture in HYBRIDS and not (c.mtp or c.pooling or head_near(model)):
            yield "MTP draft head", names.choose_head


def fetch_headers(
    name: HubName, offline: bool, folder: Path, images: bool, head: bool, gguf: bool = True
) -> Path:
    """Writes the model's files into `folder`, with zeros after their headers."""
    with online(name, offline):
        repo, files, _ = locate(name, gguf)
        for file, remote in files.items():
            download.fetch_start(remote, folder / file, has_header)
        if names.is_safetensors(files):
            return folder
        first = next(iter(files))
        for _, choose in missing_companions(folder / first, images, head):
            if companion := choose(first, download.list_files(repo)):
                beside = (folder / first).with_name(Path(companion).name)
                download.fetch_start(download.locate_all(repo, [companion])[companion], beside, has_header)
    return folder / first


def has_header(path: Path) -> bool:
    """Says whether enough has arrived to judge a file that is zeros after the part downloaded."""
    if path.suffix == ".safetensors":
        with path.open("rb") as stream:
            stream.seek(min(7 + int.from_bytes(stream.read(8), "little"), path.stat().st_size))
            return stream.read(1) != b"\0"
    try:
        return path.suffix.lower() == ".gguf" and bool(read_gguf(path))
    except ModelError as error:
        return isinstance(error, UnknownFormatError)
