"""The declared models: the OpenAPI document, its page, and errors in the client's own field names."""

import email.utils
import time

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI
from opentelemetry import trace

import hybrid
from hybrid.request import Request
from hybrid.serve.protocols import all_routes
from hybrid.serve.validation import validate
from tests.serve.protocols.test_refusals import CHAT, RICH, bounded, message
from tests.support.protocols import bodies, frames, user

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = {route.path: route for route in all_routes() if route.protocol.published}


@pytest.fixture(scope="module")
def document(client):
    return client.get("/openapi.json").json()


def check(document, content, value):
    jsonschema.Draft202012Validator(content["schema"] | {"components": document["components"]}).validate(
        value
    )


def test_the_document_is_openapi_with_every_route_and_the_key(document):
    OpenAPI.model_validate(document)
    assert {path.replace(":path", "") for path in ROUTES} | {"/health", "/metrics"} <= document[
        "paths"
    ].keys()
    operations = [operation for path in document["paths"].values() for operation in path.values()]
    assert len({operation["operationId"] for operation in operations}) == len(operations)
    assert not any("422" in operation["responses"] for operation in operations)
    schemes = document["components"]["securitySchemes"]
    assert document["paths"][CHAT]["post"]["security"] == [{name: []} for name in schemes] != []
    assert "security" not in document["paths"]["/health"]["get"]


@pytest.mark.parametrize("path", RICH)
def test_requests_replies_events_and_errors_fit_the_document(client, document, path):
    operation, body = document["paths"][path]["post"], bounded(RICH[path])
    request = operation["requestBody"]["content"]["application/json"]
    check(document, request, body)
    with pytest.raises(jsonschema.ValidationError):
        check(document, request, dict.fromkeys(body, 0.5))
    for media_type, content in operation["responses"]["200"]["content"].items():
        reply = client.post(path, json=body | {"stream": media_type != "application/json"})
        assert reply.status_code == 200 and reply.headers["content-type"].startswith(media_type)
        for value in [reply.json()] if media_type == "application/json" else frames(reply.text):
            check(document, content, value)
    check(document, operation["responses"]["400"]["content"]["application/json"], client.post(path).json())


def test_every_example_on_the_docs_page_runs(every_kind):
    document = every_kind.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            content = operation.get("requestBody", {}).get("content", {}).get("application/json")
            filled = path.format(
                **{each["name"]: each["example"] for each in operation.get("parameters", ())}
            )
            reply = every_kind.request(method, filled, json=content and content["example"])
            assert reply.status_code == 200, (path, reply.text)
            if content:
                check(document, content, content["example"])
            if replied := operation["responses"]["200"]["content"].get("application/json"):
                check(document, replied, reply.json())


BAD_SCHEMA = {"$ref": "#"}
RESULT = {"type": "tool_result", "tool_use_id": "c"}


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        *((CHAT, {key: -3}, key) for key in ("max_completion_tokens", "max_tokens", "n_predict")),
        *((CHAT, {key: -3}, key) for key in ("repetition_penalty", "repeat_penalty", "repetition_range")),
        *((CHAT, {key: "x"}, key) for key in ("n_predict", "repetition_slope", "think", "json_schema")),
        *((CHAT, {key: -3}, key) for key in ("thinking_token_budget", "reasoning_budget", "top_logprobs")),
        (CHAT, {"reasoning": {"max_tokens": -3}}, "reasoning.max_tokens"),
        (CHAT, {"json_schema": BAD_SCHEMA}, "json_schema"),
        (CHAT, {"guided_regex": "("}, "guided_regex"),
        (CHAT, {"grammar": "start: ("}, "grammar"),
        ("/v1/completions", {"logprobs": -3}, "logprobs"),
        (RESPONSES, {"max_output_tokens": -3}, "max_output_tokens"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": BAD_SCHEMA}}}, "text.format"),
        (MESSAGES, {"stop_sequences": ["a"] * 99}, "stop_sequences"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": -3}}, "thinking.budget_tokens"),
        (MESSAGES, {"system": "s", "messages": [{"role": "robot"}]}, "messages[0]"),
        (MESSAGES, {"messages": user([RESULT | {"content": [3]}])}, "messages[0].content[0].content[0]"),
        ("/api/chat", {"options": {"num_predict": -3}}, "options.num_predict"),
        ("/api/chat", {"options": {"top_p": 3}}, "options.top_p"),
        ("/api/generate", {"format": BAD_SCHEMA}, "format"),
        ("/generate", {"repetition_penalty_slope": -3}, "repetition_penalty_slope"),
    ],
)
def test_an_error_names_the_field_as_the_client_spelt_it(client, path, fields, name):
    response = client.post(path, json=bodies("Hello")[path] | fields)
    assert response.status_code == 400 and message(path, response).split()[0].rstrip(":") == name
    if path.startswith("/v1/") and path != MESSAGES:
        assert response.json()["error"]["param"] == name


def test_a_whole_float_is_an_integer(client):
    reply = client.post("/v1/completions", json={"prompt": [40.0], "max_tokens": 3.0, "ignore_eos": True})
    assert reply.json()["usage"]["completion_tokens"] == 3


def test_text_parts_give_the_same_prompt_in_every_protocol():
    def parts(kind="text"):
        return [{"type": kind, "text": text} for text in ("One.", "Two.")]

    def turns(kind="text"):
        return [{"role": role, "content": parts(kind)} for role in ("system", "user", "assistant", "user")]

    requests = {
        CHAT: {"messages": turns(), "think": False},
        RESPONSES: {"input": turns("input_text"), "think": False},
        MESSAGES: {"system": parts(), "messages": turns()[1:]},
        "/api/chat": {"messages": turns(), "think": False},
    }
    with hybrid.load("demo", gpu=False, threads=1, cache_disk=0) as session:
        expected = session.prepare(Request(messages=turns(), thinking=False)).prompt.tokens
        for path, body in requests.items():
            generation = ROUTES[path].handler(validate(ROUTES[path].request, body), session)
            assert generation.prepare(session)[0].prompt.tokens == expected, path


def test_every_reply_has_the_date(client):
    for response in (
        client.get("/health"),
        client.head("/v1/models"),
        client.get("/nowhere"),
        client.get("/props", headers={"origin": "https://example.com"}),
        client.post("/stream/generate", json={"prompt": "Hi", "max_tokens": 1}),
    ):
        (date,) = response.headers.get_list("date")
        assert abs(email.utils.parsedate_to_datetime(date).timestamp() - time.time()) < 600


def test_fastapi_sends_nothing_to_an_opentelemetry_provider(client, monkeypatch):
    asked = []

    class Provider(trace.TracerProvider):
        def get_tracer(self, *names, **options):
            asked.append(names)
            return trace.NoOpTracer()

    monkeypatch.setattr(trace, "get_tracer_provider", Provider)
    assert client.get("/props").status_code == 200 and not asked


def test_the_docs_page_names_only_files_that_this_server_has(client):
    page = client.get("/docs")
    assert "://" not in page.text and "default-src 'self'" in page.headers["content-security-policy"]
    for name in ("swagger-ui-bundle.js", "swagger-ui.css", "favicon.png"):
        assert f"/docs/{name}" in page.text and client.get(f"/docs/{name}").content
