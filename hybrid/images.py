"""Checks and sizes an image from its header, and decodes it only when the vision encoder needs its pixels."""

import hashlib
import importlib
import io
import math
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import HybridError, InputError, NotFoundError, RequestError
from hybrid.modelfile.mmproj import MERGE, PATCH
from hybrid.settings import IMAGE_TOKENS

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

START, PAD, END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"  # the pad is repeated for each token
TOKEN_SIDE = PATCH * MERGE  # pixels
FEWEST_TOKENS = 64  # a smaller image is enlarged, as Qwen does
LOW_DETAIL_TOKENS = 256
MAX_PIXELS = 128_000_000
MAX_BYTES = 512 << 20
MAX_RATIO = 200  # of the sides; Qwen's own limit
MAX_IMAGES = 256  # in one request

# Pillow's name for each format that we read, and how its files begin.
SIGNATURES = {
    "Png": rb"\x89PNG\r\n\x1a\n",
    "Jpeg": rb"\xff\xd8\xff",
    "WebP": rb"RIFF....WEBP",
    "Gif": rb"GIF8[79]a",
    "Bmp": rb"BM.{13}\0\0\0",
}
ORIENTATION = 0x0112  # the EXIF tag
UPRIGHTING = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
UPRIGHTING |= {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}  # these swap the sides


@dataclass(frozen=True)
class ImageInput:
    """A checked image, still as its file. Images with equal digests give equal embeddings."""

    data: bytes = field(repr=False, compare=False)
    format: str  # as in SIGNATURES
    orientation: int
    rows: int  # of tokens
    columns: int
    digest: bytes  # 32 bytes, of the file and the grid
    name: str = field(default="the image", compare=False)  # for errors

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def media_type(self) -> str:
        return f"image/{self.format.lower()}"

    @property
    def extent(self) -> int:
        """How far the image moves the rotary position. The position lags by the rest of its tokens."""
        return max(self.rows, self.columns)

    def positions(self, first: int) -> NDArray[np.int32]:
        """Makes each token's time, row and column, [tokens, 3], for an image that starts at `first`."""
        return first + np.indices((1, self.rows, self.columns), np.int32).reshape(3, -1).T

    def pixels(self) -> NDArray[np.uint8]:
        """Decodes the first frame, upright, on white, and stretched to its tokens: [height, width, 3]."""
        from PIL.Image import Resampling, Transpose

        with refusing_damage(self.name, self.format):
            image = as_rgb(read_header(self.data, self.format))
        if self.orientation in UPRIGHTING:
            image = image.transpose(Transpose[UPRIGHTING[self.orientation]])
        return np.asarray(
            image.resize((self.columns * TOKEN_SIDE, self.rows * TOKEN_SIDE), Resampling.BICUBIC)
        )


@dataclass(frozen=True)
class PlacedImage:
    """An image in a prompt. Its tokens, from `start` to `stop`, begin and end with a marker."""

    image: ImageInput
    start: int
    markers: tuple[int, int]  # their ids

    @property
    def stop(self) -> int:
        return self.start + self.image.tokens + 2


def format_of(head: bytes) -> str | None:
    """Names the format of a file from its first 18 bytes, if it is one that we read."""
    return next((name for name, start in SIGNATURES.items() if re.match(start, head[:18], re.DOTALL)), None)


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
    if not (kind := format_of(data)):
        raise RequestError.at(
            name, f"is not a PNG, JPEG, WebP, GIF or BMP file: it starts with {data[:12]!r}"
        )
    with refusing_damage(name, kind):
        image = read_header(data, kind)
        width, height = check_size(image.size, name)
        if not is_whole(image, data):
            raise ValueError("it is cut short")
    orientation = orientation_of(image, data)
    rows, columns = grid(*((height, width) if orientation > 4 else (width, height)), max_tokens)
    digest = hashlib.sha256(f"{rows} {columns} ".encode())
    digest.update(data)
    return ImageInput(data, kind, orientation, rows, columns, digest.digest(), name)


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
        raise RequestError.at(path, f"is over the limit of {MAX_BYTES >> 20} MiB for an image")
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


@contextmanager
def refusing_damage(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (HybridError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise many kinds
        raise RequestError.at(name, f"is a damaged {kind.upper()} image: {error!s:.120}") from None


def read_header(data: bytes, kind: str) -> "ImageFile":
    """Opens a file with its format's own reader. `Image.open` would apply its own limit on size."""
    reader = getattr(importlib.import_module(f"PIL.{kind}ImagePlugin"), f"{kind}ImageFile")
    image: ImageFile = reader(io.BytesIO(data))
    return image


def check_size(size: tuple[int, int], name: str) -> tuple[int, int]:
    width, height = size
    if width * height > MAX_PIXELS:
        raise RequestError.at(name, f"has {width} x {height} pixels, over the limit of {MAX_PIXELS:,} in all")
    if not 0 < max(size) <= MAX_RATIO * min(size):
        raise RequestError.at(
            name, f"has {width} x {height} pixels; one side may be at most {MAX_RATIO} times the other"
        )
    return size


def is_whole(image: "ImageFile", data: bytes) -> bool:
    """Says whether all of the first frame is there, without decoding it. WebP's reader has checked that."""
    if image.format == "PNG":
        image.verify()  # every chunk's checksum
    elif image.format == "JPEG":
        assert image.fp
        return data.find(b"\xff\xd9", image.fp.tell()) >= 0  # the end marker, after the headers' thumbnail
    elif image.format == "GIF":
        at = image.tile[0][2]
        while at < len(data) and data[at]:  # blocks, each after its length, up to an empty one
            at += 1 + data[at]
        return at < len(data)
    elif image.format == "BMP":
        codec, _, offset, arguments = image.tile[0]
        assert isinstance(arguments, tuple)
        return codec != "raw" or bool(offset + arguments[1] * image.height <= len(data))
    return True


def orientation_of(image: "ImageFile", data: bytes) -> int:
    """Reads the EXIF orientation. As in a browser, damaged metadata leaves the image as it is."""
    from PIL.Image import Image

    if image.format == "PNG" and (at := data.rfind(b"eXIf")) > 0:  # Pillow would decode the pixels before it
        stop = at + 4 + int.from_bytes(data[at - 4 : at])
        if zlib.crc32(data[at:stop]).to_bytes(4) == data[stop : stop + 4]:
            image.info["exif"] = data[at + 4 : stop]
    with suppress(Exception):
        if (orientation := Image.getexif(image).get(ORIENTATION)) in UPRIGHTING:
            return int(orientation)
    return 1


def as_rgb(image: "Image") -> "Image":
    """Decodes to 8-bit RGB, with anything transparent laid on white."""
    from PIL import Image

    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale
        deep = np.asarray(image)
        grey = (deep.clip(0, 0xFFFF) >> 8).astype(np.uint8)
        grey[deep == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")
