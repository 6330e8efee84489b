"""The routes by which this user's commands use a running server's model."""

import json
from dataclasses import asdict

import pytest

import hybrid
from hybrid.hub import DEMO
from hybrid.request import Constraint, Request, Sampling
from hybrid.serve.models import ServedModel, ServedModels
from hybrid.serve.options import ModelOptions
from hybrid.settings import Settings
from tests.support.protocols import user
from tests.support.servers import local_client, serving


@pytest.fixture(scope="module")
def owner():
    defaults = {"system": "Be brief.", "max_tokens": 2, "stop": ["e"]}
    options = ModelOptions(
        "demo", None, Settings(gpu=False, threads=1, cache_disk=0), defaults, max_thinking=0
    )
    with (
        serving(ServedModels([ServedModel(options)]), owner_key="mine", api_key="theirs") as url,
        local_client(base_url=url, headers={"Authorization": "Bearer mine"}) as client,
    ):
        yield client


def events(client, request):
    reply = client.post("/owner/events", json={"model": "demo", "request": asdict(request)})
    return [json.loads(line) for line in reply.text.splitlines() if line]


def test_a_reply_is_that_of_a_local_session_whatever_the_servers_defaults(owner):
    options = {"thinking": True, "constraint": Constraint("choice", ["Hi there"])}
    sampling = {"temperature": 1.0, "seed": 3, "logit_bias": {40: 2.0}}
    with hybrid.load("demo", gpu=False, threads=1, cache_disk=0) as session:
        local = session.chat("Hello", **options, **sampling)
    lines = events(owner, Request(messages=user("Hello"), sampling=Sampling(**sampling), **options))
    assert [line["id"] for line in lines if line["type"] == "Token"] == local.token_ids and local.reasoning
    assert (lines[0]["prompt_tokens"], lines[-1]["type"]) == (local.prompt_tokens, "RuntimeInfo")


def test_a_refusal_has_the_commands_exit_code_and_no_path_is_opened(owner):
    message = {"role": "user", "content": "Hello", "images": [str(DEMO)]}
    (line,) = events(owner, Request(messages=[message], open_paths=True))
    assert line["error"]["exit_code"] == 5 and "never opened" in line["error"]["message"]


def test_only_the_owners_key_opens_them_and_it_opens_the_others_too(owner, client):
    (model,) = owner.get("/owner/models").json()["models"]
    assert (model["path"], model["settings"]["threads"], model["default"]) == (str(DEMO.absolute()), 1, True)
    assert owner.get("/v1/models").status_code == 200 and "/owner" not in owner.get("/openapi.json").text
    assert owner.get("/owner/models", headers={"Authorization": "Bearer theirs"}).status_code == 401
    assert client.get("/owner/models", headers={"x-api-key": ""}).status_code == 401  # it has no keys at all
