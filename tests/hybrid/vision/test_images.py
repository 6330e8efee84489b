import json
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFile, ImageOps

from hybrid.errors import InputError, NotFoundError, RequestError
from hybrid.images import decode, grid, open_image
from tests.support.systems import WINDOWS
from tests.support.vision import noise, saved

KINDS = ["PNG", "JPEG", "WEBP", "GIF", "BMP"]


@pytest.fixture
def no_decoding(monkeypatch):
    def refuse(_):
        pytest.fail("the pixels were decoded")

    def forbid():
        monkeypatch.setattr(ImageFile.ImageFile, "load", refuse)

    return forbid


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def test_sizes_and_pixels_are_the_oracles(oracle):
    folder = oracle / "vision"
    for (width, height), after in json.loads((folder / "vision.json").read_bytes())["resized"]:
        assert after is None or [32 * side for side in grid(width, height, 16_384)] == after[::-1]
    arrays, image = np.load(folder / "vision.npz"), open_image(folder / "vision-resized.png")
    first_patch = arrays["resized.pixels"][0].reshape(3, 2, 16, 16)[:, 0].transpose(1, 2, 0)
    np.testing.assert_allclose(image.pixels()[:16, :16] / 127.5 - 1, first_patch, 0, 1e-3)


@pytest.mark.parametrize(
    ("size", "expected"),
    [((1, 1), (8, 8)), ((400, 400), (12, 12)), ((1024, 768), (24, 32)), ((8064, 6048), (27, 36))],
)
def test_an_image_is_enlarged_rounded_or_shrunk(size, expected):
    assert grid(*size, 1024) == expected


@given(st.integers(1, 12_000), st.integers(1, 12_000), st.integers(1, 16_384))
def test_the_cap_always_holds(width, height, cap):
    rows, columns = grid(width, height, cap)
    assert min(rows, columns) >= 1 and rows * columns <= cap


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_is_counted_without_decoding_and_then_read(kind, no_decoding):
    data = saved(image := noise(320, 256), kind)
    assert np.abs(open_image(data).pixels() - np.asarray(image, int)).mean() < 8
    no_decoding()
    image = open_image(data)
    assert (image.rows, image.columns, image.media_type) == (8, 10, f"image/{kind.lower()}")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_file_cut_short_is_refused_before_decoding(kind, share, no_decoding):
    data = saved(noise(320, 256), kind)
    no_decoding()
    with pytest.raises(RequestError, match=f"photo is a damaged {kind}"):
        open_image(data[: max(20, int(share * len(data)))], name="photo")


def test_damage_that_only_decoding_finds_is_refused_then():
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 8, 2, 0, 0, 0))
    image = open_image(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"nonsense") + chunk(b"IEND", b""))
    for attempt in (image.pixels, image.check, image.check, image.decode_in_background().result):
        with pytest.raises(RequestError, match="the image is a damaged PNG"):
            attempt()


@pytest.mark.parametrize(("size", "words"), [((60_000, 60_000), "128,000,000"), ((4020, 20), "200 times")])
def test_limits_are_stated(size, words, no_decoding):
    data = saved(noise(8, 8))
    no_decoding()
    with pytest.raises(RequestError, match=words):
        open_image(data[:8] + chunk(b"IHDR", struct.pack(">II", *size) + data[24:29]) + data[33:])


def test_what_is_no_image_is_refused(tmp_path):
    for source in (b"", b"<svg/>", b"BMW makes cars, among other things", b"P1 2 items", 7):
        with pytest.raises(RequestError, match=r"not a PNG|must be a path"):
            open_image(source)
    with pytest.raises(NotFoundError):
        open_image(tmp_path / "absent.png")
    with pytest.raises(InputError, match="Permission denied" if WINDOWS else "directory"):
        open_image(tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "PNG", "late PNG", "AVIF", "TIFF"])
def test_exif_orientation_is_applied(kind, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    if kind == "late PNG":
        data = saved(noise(96, 64))
        data = data[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + data[-12:]
    else:
        data = saved(noise(96, 64), kind, exif=exif)
    (tmp_path / "photo").write_bytes(data)
    with Image.open(tmp_path / "photo") as image:
        for source in (tmp_path / "photo", image):
            np.testing.assert_array_equal(open_image(source, 6).pixels(), ImageOps.exif_transpose(image))


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "kind", "options", "expected"),
    [
        (Image.new("RGBA", (4, 4), (255, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "WEBP", {"lossless": True}, (255, 127, 127)),
        (Image.new("LA", (4, 4), (0, 51)), "PNG", {}, (204, 204, 204)),
        (Image.new("RGB", (4, 4), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (palette(), "PNG", {}, (10, 20, 30)),
        (palette(), "BMP", {}, (10, 20, 30)),
        (palette(), "GIF", {"transparency": 1}, (255, 255, 255)),
        (palette(), "GIF", {"save_all": True, "append_images": [noise(4, 4)]}, (10, 20, 30)),
        (Image.new("1", (4, 4), 1), "PNG", {}, (255, 255, 255)),
        (Image.new("L", (4, 4), 77), "JPEG", {"progressive": True}, (77, 77, 77)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("I;16", (4, 4), 0x8080), "PNG", {}, (128, 128, 128)),
        (Image.new("I;16", (4, 4), 0x8080), "TIFF", {}, (128, 128, 128)),
        (Image.new("F", (4, 4), 0.5), "TIFF", {}, (127, 127, 127)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", {"compression": "tiff_lzw"}, (255, 0, 0)),
    ],
)
def test_every_mode_becomes_rgb(image, kind, options, expected):
    np.testing.assert_allclose(open_image(saved(image, kind, **options), 1).pixels()[5, 5], expected, 0, 1)


def test_the_digest_follows_the_content_and_the_grid(tmp_path):
    (tmp_path / "a.png").write_bytes(data := saved(noise(300, 300)))
    assert open_image(data).digest == open_image(tmp_path / "a.png", 500).digest
    others = [open_image(data), open_image(data, 16), open_image(saved(noise(300, 300, seed=1)))]
    assert len({image.digest for image in others}) == 3


@pytest.mark.parametrize("kind", ["AVIF", "TIFF", "JPEG2000", "ICO", "QOI", "PPM"])
def test_the_other_formats_that_people_have_are_read(kind):
    image = open_image(saved(original := noise(256, 256), kind))
    assert np.abs(image.pixels() - np.asarray(original, int)).mean() < 8
    assert np.array_equal(image.decode_in_background().result().pixels(), image.pixels())


@pytest.mark.parametrize(
    ("inks", "ground"),
    [
        (["black"], 255),
        (["red", "navy"], 255),
        (["white"], 0),
        (["#ffd", "red"], 0),
        (["white", "black"], 128),
    ],
)
@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
def test_what_is_transparent_gets_a_ground_that_contrasts(kind, inks, ground):
    logo = Image.new("RGBA", (256, 256), (255, 255, 255, 0))
    for index, ink in enumerate(inks):
        ImageDraw.Draw(logo).ellipse((20 + 120 * index, 80, 100 + 120 * index, 160), ink)
    for source in (saved(logo, kind, lossless=True), logo):
        assert open_image(source).pixels()[0, 0].tolist() == [ground] * 3


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *((mode, "PNG", {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
        ("P", "PNG", {"bits": 4, "transparency": 3}),
        ("RGB", "WEBP", {}),
        ("P", "GIF", {}),
    ],
)
def test_a_large_image_is_read_in_strips_to_the_same_pixels(mode, kind, options, monkeypatch):
    image = noise(301, 203)
    image = (
        image.quantize(16)
        if mode == "P"
        else image.convert("L").convert(mode)
        if mode == "I;16"
        else image.convert(mode)
    )
    image = open_image(
        saved(image.point(lambda v: v * 256) if mode == "I;16" else image, kind, **options), 12
    )
    whole = image.pixels()
    monkeypatch.setattr(decode, "LARGE", 20_000)
    monkeypatch.setattr(decode, "STRIP", 5000)
    assert np.abs(image.pixels().astype(int) - whole).mean() <= (0.5 if options else 0)


def test_a_small_file_may_not_take_much_memory_to_decode(no_decoding):
    data = saved(noise(8, 8))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 11_000, 11_000, 8, 6, 0, 0, 1))  # interlaced
    no_decoding()
    with pytest.raises(RequestError, match="would take 461 MiB to decode"):
        open_image(data[:8] + header + data[33:])
