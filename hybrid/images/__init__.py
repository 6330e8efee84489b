"""Sizes an image in tokens from its header, and decodes it to the pixels that the vision encoder takes."""

import hashlib
import io
import math
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import InputError, NotFoundError, RequestError
from hybrid.images.decode import as_rgb, decoded_image
from hybrid.images.formats import HEAD_BYTES, NAMES, check_header, check_size, format_of, refusing_damage
from hybrid.modelfile.mmproj import MERGE, PATCH
from hybrid.settings import IMAGE_TOKENS

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["HEAD_BYTES", "NAMES", "ImageInput", "PlacedImage", "format_of", "open_image"]

START, PAD, END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"  # the pad is repeated for each token
TOKEN_SIDE = PATCH * MERGE  # pixels
FEWEST_TOKENS = 64  # a smaller image is enlarged, as Qwen does
LOW_DETAIL_TOKENS = 256
MAX_BYTES = 512 << 20
DECODING = 2  # part of each digest, and so of the prefix cache's keys: raise it when any file's pixels change
MAX_CHECKED = 65_536

checked: dict[bytes, str | None] = {}  # by digest, the complaint about each image that has been decoded


@dataclass(frozen=True)
class ImageInput:
    """A checked image, still as its file. Images with equal digests give equal embeddings."""

    data: bytes = field(repr=False, compare=False)
    format: str  # as in FORMATS
    orientation: int
    rows: int  # of tokens
    columns: int
    digest: bytes  # 32 bytes, of the file and the grid
    name: str = field(default="the image", compare=False)  # for errors
    more_pages: bool = False  # the file has pages after this one, as a scanned TIFF may
    decoded: NDArray[np.uint8] | None = field(default=None, repr=False, compare=False)

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def media_type(self) -> str:
        return "image/jp2" if self.format == "Jpeg2K" else f"image/{self.format.lower()}"

    @property
    def extent(self) -> int:
        """How far the image moves the rotary position, which is less than its number of tokens."""
        return max(self.rows, self.columns)

    def positions(self, first: int) -> NDArray[np.int32]:
        """Makes each token's time, row and column, [tokens, 3], for an image that starts at `first`."""
        return first + np.indices((1, self.rows, self.columns), np.int32).reshape(3, -1).T

    def pixels(self) -> NDArray[np.uint8]:
        """Returns the first frame, upright, opaque, and stretched to its tokens: [height, width, 3]."""
        return self._decode() if self.decoded is None else self.decoded

    def check(self) -> None:
        """Raises RequestError for damage that only decoding finds. A file is decoded for this once."""
        if (complaint := checked.get(self.digest, "")) == "":
            if len(checked) >= MAX_CHECKED:
                checked.clear()
            try:
                self._decode()
                complaint = None
            except RequestError as error:
                complaint = str(error).removeprefix(f"{self.name} ")
            checked[self.digest] = complaint
        if complaint:
            raise RequestError.at(self.name, complaint)

    def decode_in_background(self) -> "Future[ImageInput]":
        """Decodes on a thread of its own, and gives a copy whose `pixels` takes no time."""
        future = Future[ImageInput]()

        def run() -> None:
            try:
                future.set_result(replace(self, decoded=self._decode()))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="hybrid-image", daemon=True).start()
        return future

    def _decode(self) -> NDArray[np.uint8]:
        size = self.columns * TOKEN_SIDE, self.rows * TOKEN_SIDE
        with refusing_damage(self.name, self.format):
            return np.asarray(decoded_image(self.data, self.format, self.orientation, size))


@dataclass(frozen=True)
class PlacedImage:
    """An image in a prompt. Its tokens, from `start` to `stop`, begin and end with a marker."""

    image: ImageInput
    start: int
    markers: tuple[int, int]  # their ids

    @property
    def stop(self) -> int:
        return self.start + self.image.tokens + 2


def open_image(
    source: "bytes | str | os.PathLike[str] | Image",
    max_tokens: int = IMAGE_TOKENS,
    name: str = "the image",
) -> ImageInput:
    """Checks a file's bytes, a path or a Pillow image, and works out its tokens without decoding it.

    A server must pass only bytes: a string is opened as a path.
    """
    if isinstance(source, str | os.PathLike):
        data, name = read_file(os.fspath(source)), os.fspath(source)
    else:
        data = bytes(source) if isinstance(source, bytes | bytearray | memoryview) else as_file(source, name)
    kind, (width, height), orientation, more_pages = check_header(data, name)
    rows, columns = grid(*((height, width) if orientation > 4 else (width, height)), max_tokens)
    digest = hashlib.sha256(f"{DECODING} {rows} {columns} ".encode())
    digest.update(data)
    return ImageInput(data, kind, orientation, rows, columns, digest.digest(), name, more_pages)


def grid(width: int, height: int, max_tokens: int) -> tuple[int, int]:
    """Picks an image's rows and columns of tokens by Qwen's rule, but never more than `max_tokens`."""
    sides, fewest = (height, width), min(FEWEST_TOKENS, max_tokens)
    rows, columns = (round(side / TOKEN_SIDE) for side in sides)
    if rows * columns < fewest:
        growth = math.sqrt(fewest * TOKEN_SIDE**2 / (width * height))
        rows, columns = (math.ceil(side * growth / TOKEN_SIDE) for side in sides)
    if rows * columns > max_tokens:
        excess = math.sqrt(width * height / (max_tokens * TOKEN_SIDE**2))
        rows, columns = (min(max(1, math.floor(side / excess / TOKEN_SIDE)), max_tokens) for side in sides)
    return rows, columns


def read_file(path: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"there is no file {path:.200}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path:.200}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_BYTES:
        raise RequestError.at(path, f"is over the limit of {MAX_BYTES >> 20} MiB for a file")
    return data


def as_file(image: Any, name: str) -> bytes:
    """Stores a Pillow image as a BMP file, which takes no time to write."""
    from PIL import Image, ImageOps

    if not isinstance(image, Image.Image):
        raise RequestError.at(
            name, f"is a {type(image).__name__}; it must be a path, bytes or a Pillow image"
        )
    check_size(image.size, name)
    with refusing_damage(name, "Pillow"), io.BytesIO() as file:
        as_rgb(ImageOps.exif_transpose(image)).save(file, "BMP")
        return file.getvalue()
