"""Images on the command line."""

import json
import os

import pytest
from PIL import Image

from tests.support.vision import saved

BLUE = saved(Image.new("RGB", (256, 256), "blue"), "WEBP")
QUESTION, FLAGS = "What colour is this?", ("--no-gpu", "--temperature", "0", "--thinking", "off")


@pytest.fixture(autouse=True)
def image(tmp_path):
    (tmp_path / "blue").write_bytes(BLUE)


@pytest.mark.parametrize(
    ("flags", "stdin"),
    [(("--image", "blue"), b""), (("-i", "blue"), b""), ((), BLUE)],
    ids=["image", "input", "pipe"],
)
def test_run_takes_an_image(hybrid, flags, stdin):
    assert hybrid("run", "demo", QUESTION, *flags, *FLAGS, stdin=stdin).out == "Blue.\n"


def test_run_refuses_a_bad_image_by_its_name(hybrid, tmp_path):
    (tmp_path / "torn").write_bytes(BLUE[:-20])
    assert "torn is a damaged WEBP" in hybrid("run", "demo", "--image", "torn").err
    assert hybrid("run", "demo", "--image", "absent").code == 3
    assert "--raw" in hybrid("run", "demo", "--raw", "-i", "blue").err


def test_a_saved_chat_keeps_its_images_also_before_they_are_sent(hybrid, tmp_path):
    hybrid("chat", "demo", *FLAGS, stdin="/image blue\n/image blue\n/undo\n/save a.json\n")
    (tmp_path / "blue").unlink()
    assert hybrid("chat", "demo", *FLAGS, stdin=f"/load a.json\n{QUESTION}\n/save a.json\n").out == "Blue.\n"
    image, text = json.loads((tmp_path / "a.json").read_bytes())["messages"][0]["content"]
    assert image["image_url"]["url"].startswith("data:image/webp;base64,") and text["text"] == QUESTION
    assert hybrid("chat", "--continue", *FLAGS, stdin="/retry\n").out == "Blue.\n"


@pytest.mark.skipif(os.name == "nt", reason="a backslash separates folders")
@pytest.mark.parametrize("typed", [r"it\'s\ \(1\)", r"'it'\''s (1)'", "it's (1)", '"it\'s (1)"'])
def test_a_dropped_file_is_found_however_the_terminal_quotes_it(hybrid, tmp_path, typed):
    (tmp_path / "blue").rename(tmp_path / "it's (1)")
    assert hybrid("chat", "demo", *FLAGS, stdin=f"/image {typed} \n{QUESTION}\n").out == "Blue.\n"


@pytest.mark.parametrize(
    ("lines", "sent"),
    [
        (["blue", QUESTION], QUESTION),
        (["{uri}", QUESTION], QUESTION),
        ([f"'{{path}}' {QUESTION}"], QUESTION),
        ([f"{QUESTION} ./blue "], QUESTION),
        (["Is ./blue, or ./absent, red?"], "Is ./blue, or ./absent, red?"),
    ],
)
def test_an_images_path_in_a_chat_is_attached(hybrid, asked, tmp_path, lines, sent):
    typed = "\n".join(lines).format(path=tmp_path / "blue", uri=(tmp_path / "blue").as_uri())
    assert hybrid("chat", "demo", *FLAGS, stdin=typed).code == 0
    image, text = asked[0].request.messages[0]["content"]
    assert (image["type"], text["text"]) == ("image_url", sent)


def test_a_bare_word_and_a_path_for_a_text_model_stay_text(hybrid, asked):
    hybrid("chat", "demo", *FLAGS, stdin="I like blue")
    assert "sent as a path" in hybrid("chat", "demo", "--no-images", stdin="Rename ./blue").err
    assert [each.request.messages[0]["content"] for each in asked] == ["I like blue", "Rename ./blue"]
