"""Attached files, and images that cannot be read, through each protocol."""

import pytest

from hybrid.session import Session
from tests.hybrid.text.test_attachments import b64, pdf, undecodable_png
from tests.serve.protocols.test_images import CHAT, MESSAGES, RESPONSES, results, user

OLLAMA = "/api/chat"
PATHS = [CHAT, RESPONSES, MESSAGES, OLLAMA]


def attachment(path, media_type, data):
    url, is_image = f"data:{media_type};base64,{b64(data)}", media_type.startswith("image")
    if path == MESSAGES:
        source = {"type": "base64", "media_type": media_type, "data": b64(data)}
        return {"type": "image" if is_image else "document", "title": "scan.pdf", "source": source}
    file = {"filename": "scan.pdf", "file_data": url}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url} if is_image else {"type": "input_file", **file}
    return {"type": "image_url", "image_url": {"url": url}} if is_image else {"type": "file", "file": file}


def question(path, *parts):
    return {"input" if path == RESPONSES else "messages": user(*parts)}


@pytest.fixture
def shown(client, monkeypatch):
    """Sends a request, and gives the text of its prompt, or its refusal."""
    prompts, prepare = [], Session.prepare

    def noting(session, request):
        prepared = prepare(session, request)
        prompts.append(session.tokenizer.decode(prepared.prompt.tokens))
        return prepared

    def send(path, body):
        reply = client.post(path, json=body | {"max_tokens": 0, "options": {"num_predict": 0}})
        return prompts[-1] if reply.status_code == 200 else f"{reply.status_code} {reply.text}"

    monkeypatch.setattr(Session, "prepare", noting)
    return send


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("media_type", "data"),
    [("application/pdf", pdf("Llamas hum")), ("text/plain", b"Llamas hum")],
    ids=["pdf", "text"],
)
def test_a_file_is_read_in_a_question_and_in_a_result(shown, caplog, path, media_type, data):
    part = attachment(path, media_type, data)
    assert "Llamas hum" in shown(path, question(path, part)) and "Llamas hum" in shown(
        path, results(path, part)
    )
    assert "content[" not in caplog.text  # no field of the part is said to have no effect


def test_ollamas_images_may_be_pdfs(shown):
    assert "Llamas hum" in shown("/api/generate", {"prompt": "Sum up", "images": [b64(pdf("Llamas hum"))]})


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("media_type", "data"),
    [("application/pdf", pdf("")), ("image/svg+xml", b"<svg/>"), ("image/png", undecodable_png())],
    ids=["scan", "svg", "damaged"],
)
def test_only_what_the_user_has_just_attached_is_refused(shown, path, media_type, data):
    part = attachment(path, media_type, data)
    refusal = shown(path, question(path, part))
    assert refusal.startswith("400") and "[0].content[0]" in refusal
    assert "pdf" not in media_type or "scan.pdf" in refusal
    assert " left out" in (prompt := shown(path, results(path, part))) and prompt.startswith("<|im_start|>")


def test_a_scan_that_claude_code_puts_beside_its_tools_result_is_a_note(shown):
    body = results(MESSAGES, {"type": "text", "text": "PDF file read"})
    body["messages"][-1]["content"].append(attachment(MESSAGES, "application/pdf", pdf("")))
    assert " left out" in shown(MESSAGES, body).partition("PDF file read")[2].partition("</tool_response>")[0]


@pytest.mark.parametrize("path", PATHS)
def test_text_parts_stay_apart(shown, path):
    parts = [
        {"type": "input_text" if path == RESPONSES else "text", "text": text} for text in ("12", "34", " 5")
    ]
    assert "user\n12\n34 5<" in shown(path, question(path, *parts))
