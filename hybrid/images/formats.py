"""Recognises an image's format, and checks all that can be checked without decoding its pixels."""

import importlib
import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from hybrid.errors import HybridError, RequestError

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 128_000_000
MAX_RATIO = 200  # of the sides; Qwen's own limit
MAX_ICON_SIDE = 1024
# The memory that decoding may take: a fixed amount, and more in proportion to the file's size.
MAX_DECODE_BYTES, DECODE_BYTES_PER_BYTE = 384 << 20, 200

HEAD_BYTES = 64
PNG = b"\x89PNG\r\n\x1a\n"
# By the name of Pillow's plugin: how a file begins, and the copies of its pixels that the decoder holds.
FORMATS = {
    "Png": (re.escape(PNG), 1),
    "Jpeg": (rb"\xff\xd8\xff", 2),
    "WebP": (rb"RIFF....WEBP", 4),
    "Gif": (rb"GIF8[79]a", 2),
    "Bmp": (rb"BM.{13}\0\0\0", 1),
    "Avif": (rb"\0...ftyp(....)*avi[fs]", 4),
    "Tiff": (rb"II[*+]\0|MM\0[*+]", 2),
    "Jpeg2K": (rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", 6),
    "Ico": (rb"\0\0\x01\0[^\0]\0", 1),
    "Psd": (rb"8BPS\0\x01", 2),
    "Qoi": (rb"qoif.{8}[\x03\x04]", 2),
    "Ppm": (rb"P[4-6]\s+#|P[1-6]\s+(#[^\n]*\n)*\d+\s+\d+\s+\d*[\s\d\0-\x1f\x80-\xff]", 2),
}
NAMES = "PNG, JPEG, WebP, GIF, BMP, AVIF, TIFF, JPEG 2000, ICO, PSD, QOI or PNM"
# The channels of a PNG's pixel, by the file's colour type.
PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
ORIENTATION = 0x0112  # the EXIF tag


def format_of(head: bytes) -> str | None:
    """Names the format of a file from its first HEAD_BYTES, if it is one that we read."""
    head = head[:HEAD_BYTES]
    return next((name for name, (start, _) in FORMATS.items() if re.match(start, head, re.DOTALL)), None)


def check_header(data: bytes, name: str) -> tuple[str, tuple[int, int], int, bool]:
    """Returns an image's format, size, EXIF orientation and whether more pages follow, or refuses it."""
    if not (kind := format_of(data)):
        found = (
            "it is HEIC, so save it as JPEG" if data[4:11] == b"ftyphei" else f"it starts with {data[:12]!r}"
        )
        raise RequestError.at(name, f"is not a {NAMES} image: {found}")
    with refusing_damage(name, kind):
        image = read_header(data, kind)
        check_size(image.size, name)
        limit = MAX_DECODE_BYTES + DECODE_BYTES_PER_BYTE * len(data)
        if (needed := decoding_bytes(image, kind, data)) > limit:
            raise RequestError.at(
                name,
                f"has {image.width} x {image.height} pixels, which would take {needed >> 20} MiB to decode; "
                f"the limit for a file of its size is {limit >> 20} MiB, so shrink it",
            )
        if not is_whole(image, data):
            raise ValueError("it is cut short")
    return (
        kind,
        image.size,
        orientation_of(image, data),
        kind == "Tiff" and getattr(image, "is_animated", False),
    )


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
    if kind == "Ico":  # its reader decodes at once, whatever size the PNG inside turns out to have
        for found in re.finditer(re.escape(PNG), data):
            if max(struct.unpack_from(">II", data, found.start() + 16)) > MAX_ICON_SIDE:
                raise ValueError(f"it holds an icon of over {MAX_ICON_SIDE} pixels a side")
    reader = getattr(importlib.import_module(f"PIL.{kind}ImagePlugin"), f"{kind}ImageFile")
    image: ImageFile = reader(io.BytesIO(data))
    return image


def check_size(size: tuple[int, int], name: str) -> None:
    width, height = size
    if width * height > MAX_PIXELS:
        raise RequestError.at(name, f"has {width} x {height} pixels, over the limit of {MAX_PIXELS:,} in all")
    if not 0 < max(size) <= MAX_RATIO * min(size):
        raise RequestError.at(
            name, f"has {width} x {height} pixels; one side may be at most {MAX_RATIO} times the other"
        )


def decoding_bytes(image: "ImageFile", kind: str, data: bytes) -> int:
    """Estimates the memory that decoding takes, where that grows with the number of pixels."""
    if (kind == "Png" and png_pixel_bits(data)) or (kind == "Jpeg" and not image.info.get("progressive")):
        return 0
    return image.width * image.height * (1 if image.mode in ("1", "L", "P") else 4) * FORMATS[kind][1]


def png_pixel_bits(data: bytes) -> int | None:
    """Returns the bits in a PNG's pixel, if it can be decoded a few rows at a time."""
    depth, colour, _, _, interlaced = data[24:29]
    bits = depth * PNG_CHANNELS[colour]
    return bits if bits <= 32 and not interlaced else None


def is_whole(image: "ImageFile", data: bytes) -> bool:
    """Returns False if the first frame is cut short, as far as that shows without decoding it."""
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

    if image.format == "TIFF":  # Pillow turns it upright
        return 1
    if image.format == "PNG" and (at := data.rfind(b"eXIf")) > 0:  # Pillow would decode the pixels before it
        stop = at + 4 + int.from_bytes(data[at - 4 : at])
        if zlib.crc32(data[at:stop]).to_bytes(4) == data[stop : stop + 4]:
            image.info["exif"] = data[at + 4 : stop]
    with suppress(Exception):
        if (orientation := Image.getexif(image).get(ORIENTATION, 1)) in range(2, 9):
            return int(orientation)
    return 1
