"""Decodes an image to 8-bit RGB at a given size. A large one is shrunk a strip at a time, to save memory."""

import os
import struct
import threading
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from hybrid.images.formats import PNG, png_pixel_bits, read_header

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

LARGE = 1 << 23  # pixels; a 4K screen has fewer
STRIP = 1 << 20  # pixels
DRAFT_MARGIN = 3  # a JPEG's decoder may shrink it, roughly, to this many times its final size
UPRIGHTING = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
UPRIGHTING |= {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}  # these swap the sides

GROUNDS = (255, 0, 128)  # grey levels, the preferred first
FAINT = 48  # a grey level this close to the ground's is hard to see
MOST_FAINT = 0.05  # the share of an outline that may be faint on a preferred ground

# Large images are decoded one at a time, so that many requests take the memory of one. A forked child
# must not wait for its parent's thread, so each process has its own lock.
large_locks: dict[int, threading.Lock] = {}


def decoded_image(data: bytes, kind: str, orientation: int, size: tuple[int, int]) -> "Image":
    """Returns the first frame, upright, opaque, and stretched to `size`."""
    from PIL.Image import Resampling, Transpose

    header = read_header(data, kind)
    image: Image = header
    if header.width * header.height > LARGE:
        with large_locks.setdefault(os.getpid(), threading.Lock()):
            image = shrink(header, data, size[::-1] if orientation > 4 else size)
            header.close()
    image = as_rgb(image)
    if orientation in UPRIGHTING:
        image = image.transpose(Transpose[UPRIGHTING[orientation]])
    return image.resize(size, Resampling.BICUBIC)


def shrink(header: "ImageFile", data: bytes, size: tuple[int, int]) -> "Image":
    """Resizes each strip's rows, and then the columns. That is Pillow's order, so the result is too."""
    from PIL import Image

    if header.width * header.height > 4 * LARGE:
        header.draft(None, (DRAFT_MARGIN * size[0], DRAFT_MARGIN * size[1]))
    (width, height), rows = header.size, max(1, STRIP // header.width)
    if header.format == "PNG" and (bits := png_pixel_bits(data)):
        strips = png_strips(header, data, bits, rows)
    else:
        strips = (header.crop((0, top, width, min(top + rows, height))) for top in range(0, height, rows))
    narrow = Image.new("RGBA" if header.has_transparency_data else "RGB", (size[0], height))
    for top, strip in zip(range(0, height, rows), strips, strict=True):
        narrow.paste(as_8_bit(strip).resize((size[0], strip.height), Image.Resampling.BICUBIC), (0, top))
    return narrow.resize(size, Image.Resampling.BICUBIC)


def png_strips(header: "ImageFile", data: bytes, bits: int, rows: int) -> Iterator["Image"]:
    """Decodes a PNG `rows` at a time, which Pillow cannot do by itself.

    Each row is stored as a filter's number and its differences from the row above. So a strip is given to
    Pillow's decoder behind the previous strip's last row, unfiltered.
    """
    from PIL import Image

    stride, lanes = (header.width * bits + 7) // 8, max(1, bits // 8)
    mode = ("L", "LA", "RGB", "RGBA")[lanes - 1]  # one that keeps the bytes as they are
    above = bytes(stride)
    for block in png_blocks(data, (1 + stride) * rows, (1 + stride) * header.height):
        count, stored = len(block) // (1 + stride), zlib.compress(b"\0" + above + block, 0)
        raw = Image.frombytes(mode, (stride // lanes, 1 + count), stored, "zip", mode).tobytes()[stride:]
        strip = Image.frombytes(header.mode, (header.width, count), raw, "raw", header.tile[0].args)
        strip.info, above = header.info, raw[-stride:]
        if header.palette and header.mode == "P":
            strip.putpalette(header.palette)
        yield strip


def png_blocks(data: bytes, size: int, total: int) -> Iterator[bytes]:
    """Yields the first `total` bytes of a PNG's decompressed data, `size` at a time."""
    inflater, block, at = zlib.decompressobj(), bytearray(), len(PNG)
    while total:
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IEND":
            raise ValueError("some of its rows are missing")
        for start in range(at + 8, at + 8 + length, 4096) if kind == b"IDAT" else ():
            block += inflater.decompress(data[start : min(start + 4096, at + 8 + length)])  # 4 MB at most
            while 0 < (count := min(size, total)) <= len(block):
                yield bytes(block[:count])
                del block[:count]
                total -= count
            if not total:
                return
        at += length + 12


def as_8_bit(image: "Image") -> "Image":
    """Converts to RGB, or to RGBA if any pixel may be transparent."""
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip and not scale
        deep = np.asarray(image)
        grey = (deep.clip(0, 1) * 255 if image.mode == "F" else deep.clip(0, 0xFFFF) >> 8).astype(np.uint8)
        clear = image.info.get("transparency")
        image = Image.fromarray(grey if clear is None else np.dstack([grey, (deep != clear) * np.uint8(255)]))
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def as_rgb(image: "Image") -> "Image":
    """Converts to RGB, with anything transparent laid on a ground that contrasts with it."""
    from PIL import Image

    if (image := as_8_bit(image)).mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, (ground_for(image),) * 3), image).convert(
        "RGB"
    )


def ground_for(image: "Image") -> int:
    """Picks the grey level to show through an RGBA image: white, unless its outline would be lost on that.

    The outline is the pixels that the ground shows through or touches. Each counts by its opacity.
    """
    alpha = np.asarray(image.getchannel("A"))
    clear = np.pad(alpha < 255, 1)
    outline = clear[1:-1, 1:-1] | clear[:-2, 1:-1] | clear[2:, 1:-1] | clear[1:-1, :-2] | clear[1:-1, 2:]
    outline &= alpha > 0
    levels = np.bincount(np.asarray(image.convert("L"))[outline], alpha[outline], minlength=256)
    faint = {ground: levels[abs(np.arange(256) - ground) < FAINT].sum() for ground in GROUNDS}
    return min(GROUNDS, key=lambda ground: max(faint[ground], MOST_FAINT * levels.sum()))
