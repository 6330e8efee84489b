"""Lists and downloads files on the Hugging Face hub.

`hf_hub_download` discards a partial file, so transfers use the library's session and resume by themselves.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from hybrid import host
from hybrid.display import format_bytes, progress
from hybrid.errors import HybridError, NetworkError, NotFoundError
from hybrid.hub.names import is_plain, pinned
from hybrid.hub.store import locked, partial_files

TIMEOUT = 20  # seconds for an answer about a repository
ATTEMPTS = 3  # in a row, without one new byte
MAX_HEADER = 256 << 20
CHECK_THE_NAME = "; check the name, or set HF_TOKEN"

# Otherwise the library fetches a list of coding agents, and tells the hub which of them is running.
constants.HF_HUB_DISABLE_TELEMETRY = True


class UnreachableError(NetworkError):
    """The hub gave no answer at all."""


@dataclass(frozen=True)
class RemoteFile:
    label: str
    url: str  # fixed to one commit
    size: int
    etag: str  # for a large file, its SHA-256

    def is_in(self, path: Path) -> bool:
        """Says whether the file has this one's size and, where the hub gives one, its SHA-256."""
        if path.stat().st_size != self.size or not re.fullmatch("[0-9a-f]{64}", self.etag):
            return path.stat().st_size == self.size
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == self.etag


@contextmanager
def hub_errors(what: str) -> Iterator[None]:
    """Turns a failed request to the hub into an error that names `what` was asked for."""
    try:
        yield
    except EntryNotFoundError:
        raise NotFoundError(f"the hub has no file {what}") from None
    except HfHubHTTPError as error:
        status = error.response.status_code
        hint = CHECK_THE_NAME if status in (401, 403, 404) else ""
        hint = "; accept its terms and set HF_TOKEN" if isinstance(error, GatedRepoError) else hint
        raise NetworkError(f"the hub refused {what} (HTTP {status}){hint}") from None
    except Exception as error:  # the HTTP library, and so its errors, differ between the client's versions
        reason = " ".join(str(error).split())[:120] or type(error).__name__
        message = f"the hub at {constants.ENDPOINT} could not be reached for {what} ({reason})"
        raise UnreachableError(message) from None


def list_files(repo: str) -> list[str]:
    with hub_errors(repo):
        files = hf.HfApi().model_info(repo, timeout=TIMEOUT).siblings or []
    return [file.rfilename for file in files if is_plain(file.rfilename)]


def locate_all(repo: str, files: Sequence[str]) -> dict[str, RemoteFile]:
    """Locates files in the revision of the first, so that a change to the repository cannot mix two."""
    located, commit = {}, None
    for file in files:
        revision, path = pinned(file)
        with hub_errors(label := f"{repo}/{path}"):
            url = hf.hf_hub_url(repo, path, revision=commit or revision)
            found = hf.get_hf_file_metadata(url, timeout=TIMEOUT)
        if found.size is None:
            raise NetworkError(f"the hub gave no size for {label}")
        url = hf.hf_hub_url(repo, path, revision=(commit := commit or found.commit_hash or revision))
        located[file] = RemoteFile(label, url, found.size, found.etag or "")
    return located


def chunks(remote: RemoteFile, start: int) -> Generator[bytes, None, None]:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    headers |= {"Range": f"bytes={start}-"} if start else {}
    options: dict[str, Any] = {"timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT, "follow_redirects": True}
    with (
        hub_errors(remote.label),
        get_session().stream("GET", remote.url, headers=headers, **options) as reply,
    ):
        hf_raise_for_status(reply)
        skip = 0 if reply.status_code == 206 else start  # a server may ignore the range
        for chunk in reply.iter_bytes():
            yield chunk[skip:]
            skip = max(0, skip - len(chunk))


def fetch_all(files: Mapping[str, RemoteFile], folder: Path) -> None:
    """Downloads a model's files, first dropping any that an earlier attempt took from another revision."""
    with locked(folder):
        if not all((folder / file).exists() for file in files):
            for file, remote in files.items():
                if (folder / file).exists() and not remote.is_in(folder / file):
                    (folder / file).unlink()
        missing = {
            folder / file: remote.size for file, remote in files.items() if not (folder / file).exists()
        }
        needed = sum(missing.values()) - sum(
            p.stat().st_size for path in missing for p in partial_files(path)
        )
        if needed > (free := shutil.disk_usage(folder).free):
            raise HybridError(
                f"the download needs {format_bytes(needed)}, but {folder} has {format_bytes(free)} free; "
                "free some space, or set HYBRID_HOME to another disk"
            )
    for file, remote in files.items():
        fetch(remote, folder / file)


def fetch(remote: RemoteFile, path: Path) -> None:
    """Downloads a file, resuming any earlier attempt. `path` appears only when whole and checked."""
    version = hashlib.sha256(f"{remote.etag} {remote.size}".encode()).hexdigest()[:16]
    partial = path.with_name(f"{path.name}.{version}.partial")
    with locked(path.parent):
        if path.exists():
            return
        for stale in set(partial_files(path)) - {partial}:
            stale.unlink()
        append(remote, partial)
        if not remote.is_in(partial):
            partial.unlink()
            raise NetworkError(f"{remote.label} arrived damaged: its size or checksum is wrong; try again")
        partial.replace(path)


def append(remote: RemoteFile, partial: Path) -> None:
    with partial.open("ab") as out, progress(Path(remote.label).name, remote.size, out.tell()) as advance:
        failures = 0
        while (start := out.tell()) < remote.size:
            cause = f"the hub stopped sending {remote.label}"
            try:
                for chunk in chunks(remote, start):
                    advance(out.write(chunk))
            except NetworkError as error:
                cause = str(error)
            failures = 0 if out.tell() > start else failures + 1
            if failures == ATTEMPTS:
                kept = f"; {format_bytes(start)} of {format_bytes(remote.size)} is kept for the next attempt"
                raise NetworkError(cause + kept if start else cause)
        out.flush()
        os.fsync(out.fileno())


def fetch_start(remote: RemoteFile, path: Path, enough: Callable[[Path], bool]) -> None:
    """Downloads a file's start until `enough` accepts it, and leaves zeros up to its full size."""
    check_at = 1 << 20
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as out, closing(chunks(remote, 0)) as stream:
        host.extend_with_zeros(out.fileno(), remote.size)
        for chunk in stream:
            out.write(chunk)
            if out.tell() >= check_at:
                out.flush()
                if enough(path) or check_at > MAX_HEADER:
                    return
                check_at *= 2
