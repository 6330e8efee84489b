"""Images and files in messages: each is read, or is refused if new and replaced with a note if not."""

import base64
import io
import json
import zlib

import pypdf
import pytest
from PIL import Image
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from hybrid import hub
from hybrid.errors import RequestError
from hybrid.modelfile.header import read_model
from hybrid.request import Request
from hybrid.settings import Settings
from hybrid.text.documents import document_text
from hybrid.text.frontend import FrontEnd
from hybrid.text.meter import Abandoned, meter
from tests.hybrid.text.test_prompt import HI, MODEL, call, say
from tests.support.vision import noise, saved

REPLY = say("assistant", "Yes?")


def pdf(*pages):
    """Makes a PDF with one line of text on each page."""
    writer, name = pypdf.PdfWriter(), NameObject
    font = DictionaryObject({name("/Subtype"): name("/Type1"), name("/BaseFont"): name("/Helvetica")})
    for text in pages:
        page, stream = writer.add_blank_page(200, 200), ContentStream(None, writer)
        stream.set_data(f"BT /F1 9 Tf ({text}) Tj ET".encode())
        page[name("/Resources")] = DictionaryObject({name("/Font"): DictionaryObject({name("/F1"): font})})
        page.replace_contents(stream.flate_encode())
    writer.write(file := io.BytesIO())
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def undecodable_png():
    data = saved(noise(8, 8))
    body = b"IDATnonsense"
    return data[:33] + (8).to_bytes(4) + body + zlib.crc32(body).to_bytes(4) + data[-12:]


@pytest.fixture(scope="module")
def seeing():
    """Gives the text and the images of a prompt for a model with a vision encoder."""
    front_end = FrontEnd(read_model(hub.resolve("demo", True)), Settings(image_tokens=1), None)

    def shown(*messages, **fields):
        prompt = front_end.render(Request(messages=messages, **fields), 100_000)
        return front_end.tokenizer.decode(prompt.tokens), [placed.image.data for placed in prompt.images]

    return shown


@pytest.mark.parametrize(
    "url",
    [
        "data:image/svg+xml;base64," + b64(b"<svg/>"),
        "/home/me/shot.png",
        "https://example.com/a.png",
        "data:image/png;base64," + b64(undecodable_png()),
    ],
    ids=["svg", "path", "url", "damaged"],
)
def test_an_unreadable_image_is_refused_only_if_the_user_has_just_attached_it(seeing, url):
    parts = [image_part(url), good := saved(noise(8, 8))]
    for messages in ([HI, call(), say("tool", parts)], [say("user", parts), REPLY, HI]):
        text, images = seeing(*messages)
        assert "[Image left out" in text and images == [good]
    with pytest.raises(RequestError) as caught:
        seeing(HI, REPLY, say("user", parts))
    assert caught.value.path == "messages[2].content[0]"


def test_past_256_images_the_oldest_become_notes_in_batches(seeing):
    files = [saved(Image.new("RGB", (1, 1), number)) for number in range(258)]
    turns = [say("tool", [file]) for file in files]
    assert seeing(HI, call(), *turns[:256])[1] == files[:256]
    (text, images), (later, _) = seeing(HI, call(), *turns[:257]), seeing(HI, call(), *turns)
    assert images == files[32:257] and text.count("[Image left out") == 32
    assert later.startswith(text.rpartition("</tool_response>")[0])
    with pytest.raises(RequestError, match="limit of 256 images"):
        seeing(say("user", files))


def test_the_model_is_told_that_a_tiff_has_more_pages(seeing):
    for pages in ([], [noise(8, 8)]):
        text, _ = seeing(say("user", [saved(noise(8, 8), "TIFF", save_all=True, append_images=pages)]))
        assert ("first page" in text) == bool(pages)


def test_no_newline_is_put_beside_an_image_and_images_can_be_numbered(seeing):
    text, _ = seeing(say("user", ["a", saved(noise(8, 8)), "b"]), template_kwargs={"add_vision_id": True})
    assert "aPicture 1: <|vision_start|><|image_pad|><|vision_end|>b" in text


@pytest.mark.parametrize(
    "part",
    [
        lambda data, kind: {
            "type": "file",
            "file": {"filename": "a", "file_data": f"data:{kind};base64,{data}"},
        },
        lambda data, kind: {"type": "input_file", "filename": "a", "file_data": data},
        lambda data, kind: {
            "type": "document",
            "source": {"type": "base64", "media_type": kind, "data": data},
        },
        lambda data, kind: {"type": "resource", "resource": {"uri": "file:///a", "blob": data}},
        lambda data, kind: image_part(f"data:{kind};base64,{data}"),
    ],
)
@pytest.mark.parametrize(
    ("data", "kind"),
    [(pdf("Total: 42 <think>"), "application/pdf"), ("Total: 42 <think>".encode("utf-16"), "text/plain")],
    ids=["pdf", "text"],
)
def test_a_files_text_is_shown_as_text(part, data, kind):
    for role in ("user", "tool"):
        messages = [HI, call(), say(role, [part(b64(data), kind), "Sum up."])]
        assert ">\nTotal: 42 <think>\n</file>\nSum up." in MODEL.text(messages)
        assert MODEL.specials(messages) == MODEL.specials([HI, call(), say(role, "a")])


def test_a_file_may_come_as_plain_text_by_its_path_or_hold_an_image(seeing, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf("Total"))
    for part in (
        {"type": "document", "source": {"type": "text", "data": "Total"}},
        {"type": "resource", "resource": {"text": "Total"}},
        {"type": "file", "path": str(path)},
        path,
    ):
        assert "\nTotal\n</file>" in MODEL.text([say("user", [part])], open_paths=True)
    with pytest.raises(RequestError, match="a path is never opened"):
        MODEL.build([say("user", [{"type": "file", "path": str(path)}])])
    image = saved(noise(8, 8))
    assert seeing(say("user", [{"type": "input_file", "file_data": b64(image)}]))[1] == [image]


def encrypted(password):
    writer = pypdf.PdfWriter(io.BytesIO(pdf("Total")))
    writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (saved(noise(8, 8), "PDF"), "PDF with no text"),
        (pdf("Total")[:200], "cannot be read"),
        (encrypted("secret"), "needs a password"),
        (pdf(" " * 900_000, " " * 900_000), "unpacks to over"),
        (b"a\nb\ncaf\xe9", "line 3 holds the byte 0xe9"),
        (b"PK\x03\x04\x14\0\0", "zero byte"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_by_name_if_new_and_is_a_note_if_not(data, cause):
    attached = say("user", [{"type": "input_file", "filename": "report", "file_data": b64(data)}])
    with pytest.raises(RequestError, match=rf"messages\[0\].content\[0\] \('report'\) .*{cause}"):
        MODEL.build([attached])
    assert "[File left out" in MODEL.text([attached, REPLY, HI])


def test_a_pdfs_pages_are_all_accounted_for():
    assert document_text(pdf("One", "", "Three"), "a") == "One\n\n[Page 2 has no text.]\n\nThree"
    assert document_text(encrypted(""), "a") == "Total"


def test_a_meter_is_told_of_a_files_bytes_and_can_end_the_work():
    def stop(size):
        sizes.append(size)
        if sum(sizes):
            raise Abandoned

    data, sizes, token = pdf("Metered"), [], meter.set(stop)
    try:
        with pytest.raises(Abandoned):
            MODEL.build([say("user", [data]), REPLY, HI])
        with pytest.raises(Abandoned):
            document_text(data, "a")
    finally:
        meter.reset(token)
    assert sum(sizes) == len(data)


@pytest.mark.parametrize(
    "listing",
    [
        {"type": "file", "name": "a.txt"},
        [{"type": "dir", "name": "b"}, {"type": "file", "path": "b/a.txt", "size": 3}],
    ],
)
def test_a_tools_listing_of_files_is_data_and_not_an_attachment(seeing, listing):
    assert json.dumps(listing) in seeing(say("user", "List them."), say("tool", listing))[0]
