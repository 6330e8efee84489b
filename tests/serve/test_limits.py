"""What a request holds before the queue is counted, and its work there ends when its client leaves."""

import base64
import contextlib
import random
import threading

import pytest
from PIL import Image

from hybrid.events import Started
from hybrid.serve.protocols.response_store import ENTRY_BYTES, ResponseStore
from hybrid.text.meter import spend
from tests.serve.test_overload import metric
from tests.serve.test_queue import HELLO, content, rigged
from tests.support.protocols import user
from tests.support.servers import PATIENCE, until
from tests.support.vision import saved

RESPONSES = "/v1/responses"


@pytest.fixture(scope="module")
def rig():
    with rigged(max_queue_bytes=4 << 20) as rig:
        yield rig


def test_follow_ups_are_charged_once_for_the_conversation_that_they_share(rig):
    noise = Image.frombytes("L", (1000, 1000), random.Random(0).randbytes(10**6))
    photo = {"type": "input_image", "detail": "low", "image_url": base64.b64encode(saved(noise)).decode()}
    stored = rig.client.post(RESPONSES, json={"input": user([photo]), "max_output_tokens": 0}).json()
    follow_up = {"previous_response_id": stored["id"], "input": "And?", "max_output_tokens": 0}
    first = rig.occupy()
    size = len(photo["image_url"]) + 10**6  # its text and its bytes
    with contextlib.ExitStack() as waiting:
        with rig.send(follow_up, RESPONSES):
            until(lambda: rig.health()["queue_depth"])
            for _ in range(5):
                waiting.enter_context(rig.send(follow_up, RESPONSES))
            until(lambda: rig.health()["queue_depth"] == 6)
            assert size < metric(rig.client, "queue_bytes") < 1.2 * size
        until(lambda: rig.health()["queue_depth"] == 5)
        assert size < metric(rig.client, "queue_bytes") < 1.2 * size  # though the first to pay has left
        other = {"input": user([photo | {"image_url": photo["image_url"][:-4] + "AAAA"}])}
        assert rig.client.post(RESPONSES, json=other).json()["error"]["code"] == "queue_full"
    until(lambda: metric(rig.client, "queue_bytes") < 10**5)
    rig.gate.opened.set()
    assert content(first.result()) == HELLO


def test_a_lone_request_over_the_budget_leaves_small_ones_their_share(rig):
    until(lambda: not metric(rig.client, "queue_bytes"))
    rig.gate.close_after(Started)
    with rig.send({"prompt": [[5] * 10_000] * 20}, "/v1/completions"):
        assert rig.gate.reached.wait(PATIENCE)
        assert rig.client.post("/tokenize", json={"text": "Hello"}).status_code == 200
    rig.gate.opened.set()


def test_preparation_ends_when_the_client_leaves(rig, monkeypatch):
    begun, ended = threading.Event(), threading.Event()

    def endless(session, request):
        begun.set()
        try:
            until(spend)
        finally:
            ended.set()

    monkeypatch.setattr("hybrid.Session.prepare", endless)
    with rig.send({"messages": user("Hello")}):
        assert begun.wait(PATIENCE) and not ended.is_set()
    assert ended.wait(PATIENCE / 2)
    until(lambda: 'outcome="cancelled",route="/v1/chat/completions"' in rig.client.get("/metrics").text)


def test_a_batch_shares_its_constraint_and_biases_and_names_its_long_prompt(rig):
    def texts(**fields):
        reply = rig.client.post(
            "/v1/completions", json={"prompt": ["a", "bb", "c"], "max_tokens": 4, **fields}
        )
        assert reply.status_code == 200, reply.text
        return [choice["text"] for choice in reply.json()["choices"]]

    (token,) = rig.client.post("/tokenize", json={"text": "x"}).json()["token_ids"]
    assert (texts(guided_choice=["yes"]), texts(logit_bias={token: 1000})) == (["yes"] * 3, ["xxxx"] * 3)
    error = rig.client.post("/v1/completions", json={"prompt": ["a", "1 " * 17_000, "c"]}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "prompt[1]")
    assert "prompt[1]" in error["message"]


def test_the_store_forgets_what_was_used_longest_ago():
    store, items = ResponseStore(5 * ENTRY_BYTES), {key: [{key: 1}] for key in "abc"}
    assert store.put("a", items["a"]) and store.put("b", items["b"]) and store.get("a")
    assert store.put("c", items["c"]) and not store.put("huge", [{"a": "x" * 2000}])
    assert [store.get(key) for key in ("a", "b", "c", "huge")] == [items["a"], None, items["c"], None]


@pytest.mark.parametrize("by_id", [True, False], ids=["by id", "sent again"])
def test_a_long_conversation_stores_its_photo_once(by_id):
    store, history = ResponseStore(300_000), [{"photo": "x" * 100_000}]
    store.put("other", other := [{"photo": "y" * 100_000}])
    for turn in range(14):
        history = [*history, {"turn": turn}]
        assert store.put(f"{turn}", history, f"{turn - 1}" if by_id and turn else None)
    assert (store.get("other"), store.get("13"), store.get("3")) == (other, history, history[:5])


def test_a_reply_is_stored_whole_if_the_one_before_it_is_gone_and_repeats_count_in_full():
    store, history = ResponseStore(10_000), [{"a": 1}, {"b": 2}]
    assert store.put("second", history, "first") and store.get("second") == history
    assert not store.put("repeats", [{"a": "x" * 3000}] * 4)
