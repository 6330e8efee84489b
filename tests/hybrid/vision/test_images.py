import json
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from hybrid.errors import InputError, NotFoundError, RequestError
from hybrid.images import grid, open_image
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
    with pytest.raises(RequestError, match="damaged PNG"):
        image.pixels()


@pytest.mark.parametrize(("size", "words"), [((60_000, 60_000), "128,000,000"), ((4020, 20), "200 times")])
def test_limits_are_stated(size, words, no_decoding):
    data = saved(noise(8, 8))
    no_decoding()
    with pytest.raises(RequestError, match=words):
        open_image(data[:8] + chunk(b"IHDR", struct.pack(">II", *size) + data[24:29]) + data[33:])


def test_what_is_no_image_is_refused(tmp_path):
    for source in (b"", b"<svg/>", b"BMW makes cars, among other things", saved(noise(8, 8), "TIFF"), 7):
        with pytest.raises(RequestError, match=r"not a PNG|must be a path"):
            open_image(source)
    with pytest.raises(NotFoundError):
        open_image(tmp_path / "absent.png")
    with pytest.raises(InputError, match="Permission denied" if WINDOWS else "directory"):
        open_image(tmp_path)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "WEBP", "PNG", "late PNG"])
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
    ],
)
def test_every_mode_becomes_rgb_on_white(image, kind, options, expected):
    np.testing.assert_allclose(open_image(saved(image, kind, **options), 1).pixels()[5, 5], expected, 0, 1)


def test_the_digest_follows_the_content_and_the_grid(tmp_path):
    (tmp_path / "a.png").write_bytes(data := saved(noise(300, 300)))
    assert open_image(data).digest == open_image(tmp_path / "a.png", 500).digest
    others = [open_image(data), open_image(data, 16), open_image(saved(noise(300, 300, seed=1)))]
    assert len({image.digest for image in others}) == 3
