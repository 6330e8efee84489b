"""Images through each protocol."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

import hybrid
from tests.support.servers import local_client, serving, until
from tests.support.vision import saved

DATA = base64.b64encode(saved(Image.new("RGB", (256, 256), "green"))).decode()
URL, QUESTION = f"data:image/png;base64,{DATA}", "What colour is this?"
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TEXT = {"type": "text", "text": QUESTION}
OPENAI, INPUT = {"type": "image_url", "image_url": {"url": URL}}, {"type": "input_image", "image_url": URL}
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}


def user(*parts, **more):
    return [{"role": "user", "content": list(parts), **more}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": user(OPENAI, TEXT), "temperature": 0}),
        (RESPONSES, {"input": user(INPUT, TEXT | {"type": "input_text"}), "temperature": 0}),
        (MESSAGES, {"messages": user(ANTHROPIC, TEXT), "max_tokens": 99, "temperature": 0}),
        ("/api/chat", {"messages": user(content=QUESTION, images=[DATA]), "options": {"temperature": 0}}),
        ("/api/generate", {"prompt": QUESTION, "images": [DATA], "options": {"temperature": 0}}),
    ],
)
def test_each_protocol_shows_the_model_an_image(client, path, body):
    assert '"Green."' in client.post(path, json={"model": "demo", "stream": False} | body).text


def results(path, part):
    if path == MESSAGES:
        call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [part]}
        return {
            "messages": [*user(TEXT), {"role": "assistant", "content": [call]}, *user(result)],
            "max_tokens": 1,
        }
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "1", "output": [part]}
        return {"input": [*user(content=QUESTION), call, result], "max_output_tokens": 1}
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    return {
        "messages": [*user(TEXT), call, {"role": "tool", "tool_call_id": "1", "content": [part]}],
        "max_tokens": 1,
    }


@pytest.mark.parametrize(("path", "part"), [(CHAT, OPENAI), (RESPONSES, INPUT), (MESSAGES, ANTHROPIC)])
def test_a_tools_image_counts_in_the_usage(client, path, part):
    def tokens(part):
        usage = client.post(path, json={"model": "demo"} | results(path, part)).json()["usage"]
        return sum(usage.get(key, 0) for key in ("prompt_tokens", "input_tokens", "cache_read_input_tokens"))

    word = {"type": "input_text" if path == RESPONSES else "text", "text": "a"}
    assert tokens(part) - tokens(word) == 64 + 2 - 1


def test_urls_paths_video_and_audio_are_refused_by_name(client, demo_url, tmp_path):
    (path := tmp_path / "a.png").write_bytes(base64.b64decode(DATA))
    sources = {
        f"{demo_url}/a.png": "never fetched",
        path.as_uri(): "never fetched",
        str(path): "never opened",
    }
    sources |= {"data:video/mp4;base64,AAAA": "video/mp4", URL[:-40]: "damaged PNG", URL + "é": "base64"}
    cases = [(OPENAI | {"image_url": {"url": url}}, cause) for url, cause in sources.items()]
    for part, cause in [*cases, *(({"type": kind}, kind) for kind in ("input_audio", "video_url"))]:
        reply = client.post(CHAT, json={"messages": user(part), "stream": True, "open_paths": True})
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_the_server_says_that_the_model_sees(client):
    assert client.get("/props").json()["modalities"]["vision"] is True
    assert "vision" in client.post("/api/show", json={"model": "demo"}).json()["capabilities"]


def test_the_audit_log_holds_no_pixels(tmp_path):
    log = tmp_path / "audit"
    with (
        serving(
            lambda: hybrid.load("demo", gpu=False, threads=1, cache_disk=0), audit_log=log, audit_prompts=True
        ) as url,
        local_client(base_url=url) as client,
    ):
        client.post(CHAT, json={"messages": user(OPENAI, TEXT), "max_tokens": 1})
        client.post(MESSAGES, json={"model": "demo"} | results(MESSAGES, ANTHROPIC))
        client.post("/api/generate", json={"model": "demo", "prompt": QUESTION, "images": [DATA]})
        until(lambda: log.read_text().count(QUESTION) == 3)
    assert DATA[:40] not in log.read_text()


@pytest.mark.parametrize(("model", "backend"), [("vision.gguf", "cpu"), ("vision-hf", "numpy")])
def test_the_oracles_cases_hold_over_http_cold_and_cached(oracle, model, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_HOME", str(tmp_path))
    folder = oracle / "vision"
    cases, arrays = json.loads((folder / "vision.json").read_bytes())["cases"], np.load(folder / "vision.npz")
    session = hybrid.load(str(folder / model), backend=backend, threads=1, cache_disk=0)
    with serving(lambda: session) as url, local_client(base_url=url) as client:
        for name, case in cases.items():
            for part in (p for m in case["messages"] if isinstance(m["content"], list) for p in m["content"]):
                if source := part.get("image_url"):
                    source["url"] = (
                        "data:image/png;base64,"
                        + base64.b64encode((folder / source["url"]).read_bytes()).decode()
                    )
            body = {
                "messages": case["messages"],
                "tools": case.get("tools"),
                "max_tokens": 16,
                "logprobs": True,
            }
            body |= {
                "temperature": 0,
                "presence_penalty": 0,
                "chat_template_kwargs": {"enable_thinking": False},
            }
            first, again = (client.post(CHAT, json=body).json() for _ in range(2))
            scores = first["choices"][0]["logprobs"]["content"]
            expected = arrays[f"{name}.logprobs"][range(16), arrays[f"{name}.greedy"]]
            assert first["usage"]["prompt_tokens"] == len(arrays[f"{name}.tokens"])
            assert np.allclose([score["logprob"] for score in scores], expected, atol=0.03), name
            assert again["choices"][0]["logprobs"]["content"] == scores
            assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 64
