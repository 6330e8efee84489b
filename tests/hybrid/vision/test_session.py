"""Images through a session: right answers, the cache, drafting, cancelling and refusals."""

import base64
import shutil
import threading

import numpy as np
import pytest
from PIL import Image

import hybrid
from hybrid import hub
from hybrid.engine.batch import Chunking
from hybrid.errors import ContextLengthError, RequestError
from hybrid.events import Progress
from hybrid.images import ImageInput
from hybrid.request import Request
from hybrid.runtime.fallback import FallbackRunner, StateLost
from tests.support.vision import PAD, noise, saved, their_inputs

ONE, TWO = saved(noise(320, 224, 1)), saved(noise(320, 224, 2))
RED = saved(Image.new("RGB", (256, 256), "red"))
EXACT = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 3, "thinking": False}
COLD = {"cache_ram": 0, "cache_disk": 0, "draft": "off"}


def load(model="demo", **settings):
    return hybrid.load(str(model), **{"gpu": False, "threads": 1, "cache_disk": 0} | settings)


def user(*parts):
    return {"role": "user", "content": list(parts)}


def scores(reply, choice=0):
    return [token.score for token in reply.choices[choice].tokens]


@pytest.fixture(scope="module")
def cold():
    with load(**COLD) as session:
        yield session


@pytest.fixture
def decoded(monkeypatch):
    """Lists the images whose pixels are decoded, which the vision encoder does once in each run."""
    found, pixels = [], ImageInput.pixels
    monkeypatch.setattr(ImageInput, "pixels", lambda self: found.append(self.data) or pixels(self))
    return found


@pytest.mark.parametrize(("backend", "chunk"), [("numpy", 256), ("cpu", 7), ("cpu", 256)])
def test_a_reply_about_two_images_matches_transformers(seeing, monkeypatch, backend, chunk):
    import torch

    monkeypatch.setattr(Chunking, "rows", lambda self, seconds: chunk)
    messages = [user("Compare ", ONE, saved(noise(90, 400)), " these.")]
    with load(seeing.path, backend=backend) as session:
        prompt = session.prepare(Request(messages=messages, thinking=False)).prompt
        reply = session.chat(messages, logit_bias={PAD: -100}, **EXACT)
    ids = torch.tensor([prompt.tokens + reply.token_ids[:-1]])
    inputs = their_inputs([placed.image for placed in prompt.images])
    with torch.no_grad():
        logits = seeing.model(ids, mm_token_type_ids=(ids == PAD).int(), **inputs).logits[0, -8:]
    expected = logits[:, : session.tokenizer.size].log_softmax(-1)[range(8), reply.token_ids]
    assert np.allclose([score.logprob for score in scores(reply)], expected, atol=0.03)


@pytest.mark.parametrize("draft", ["off", "ngram", "auto", "demo"])
def test_cached_and_drafted_replies_are_bit_identical_to_cold_ones(cold, draft):
    first = [user("Look at this, and say what you see in it, please: ", ONE, "What colour is this?")]
    swapped = [user(first[0]["content"][0], TWO, "What colour is this?")]
    with load(draft=draft) as session:
        reply = session.chat(first, **EXACT)
        later = [*first, reply.message(), user(TWO, "And this?")]
        for messages in (first, later, swapped, first):
            again, expected = session.chat(messages, n=2, **EXACT), scores(cold.chat(messages, **EXACT))
            assert scores(again) == scores(again, 1) == expected
    assert scores(cold.chat(swapped, **EXACT)) != scores(reply)


def test_an_image_is_seen_once_and_the_text_before_a_new_one_stays_cached(decoded, monkeypatch):
    monkeypatch.setattr("hybrid.engine.multimodal.KEPT_BYTES", 0)
    text = "Here is a long preamble. " * 12
    first = [user(text, ONE, "What colour is this?")]
    with load() as session:
        placed = session.prepare(Request(messages=first)).prompt.images[0]
        reply = session.chat(first, **EXACT)
        assert session.chat([user(text, TWO, "What?")], **EXACT).cached_tokens == placed.start
        for messages in (first, [*first, reply.message(), user("Why?")], [user(text, ONE, "Say more.")]):
            assert session.chat(messages, **EXACT).cached_tokens >= placed.stop
    assert decoded == [ONE, TWO]


def test_a_restart_sees_no_image_again_unless_the_encoder_has_changed(tmp_path, monkeypatch, decoded):
    monkeypatch.setenv("HYBRID_HOME", str(tmp_path))
    vision = shutil.copy(next(hub.DEMO.parent.glob("*mmproj*")), tmp_path / "tower.gguf")

    def ask(image):
        with load(cache_disk=1 << 30, mmproj=vision) as session:
            return session.chat([user(image, "What colour is this?")], **EXACT)

    first, again = ask(ONE), ask(ONE)
    assert scores(first) == scores(again) and again.cached_tokens > 70 and decoded == [ONE]
    assert ask(TWO).cached_tokens == 0
    data = bytearray(vision.read_bytes())
    data[len(data) // 8 * 4] ^= 1
    vision.write_bytes(data)
    assert ask(ONE).cached_tokens == 0


def test_cancelling_within_the_encoder_loses_nothing(cold):
    messages, cancel = [user(ONE, "What colour is this?")], threading.Event()
    with load() as session:
        seen = []
        for event in session.events(session.prepare(Request(messages=messages)), cancel):
            if isinstance(event, Progress):
                seen.append(event)
                cancel.set()
        assert [each.picture for each in seen] == [0.0] and event.reason == "cancelled"
        assert scores(session.chat(messages, **EXACT)) == scores(cold.chat(messages, **EXACT))


@pytest.mark.parametrize(("method", "call"), [("attempt", 3), ("forward", 1), ("forward", 4), ("forward", 6)])
def test_a_state_that_is_lost_with_the_gpu_is_rebuilt_with_its_images(cold, monkeypatch, method, call):
    messages, calls, real = [user(ONE, "and", TWO, "?")], [], getattr(FallbackRunner, method)
    expected = scores(cold.chat(messages, **EXACT))

    def failing(self, *args):
        calls.append(args)
        if len(calls) == call:
            self.reset()
            raise StateLost
        return real(self, *args)

    with load(**COLD) as session:
        monkeypatch.setattr(FallbackRunner, method, failing)
        assert scores(session.chat(messages, **EXACT)) == expected and len(calls) > call


def test_scoring_the_prompt_changes_no_reply(cold):
    messages = [user(ONE, "What colour is this?")]
    scored = cold.chat(messages, prompt_logprobs=True, **EXACT)
    assert scores(scored) == scores(cold.chat(messages, **EXACT))


def test_python_takes_paths_bytes_and_pillow_images(cold, tmp_path):
    (path := tmp_path / "all red.png").write_bytes(RED)
    for image in (path, str(path), path.as_uri(), RED, Image.open(path), base64.b64encode(RED).decode()):
        assert cold.chat("What colour is this?", images=[image], temperature=0).text == "Red."
    with pytest.raises(RequestError, match="a path is never opened"):
        cold.prepare(Request(messages=[user({"type": "image", "image": str(path)})]))


def test_images_count_towards_the_limits(cold):
    def tokens(detail):
        part = {
            "type": "image_url",
            "image_url": {"url": saved(Image.new("1", (999, 999))), "detail": detail},
        }
        return cold.prepare(Request(messages=[user(part)])).prompt.images[0].image.tokens

    assert (tokens("low"), tokens("high")) == (256, 961)
    with pytest.raises(ContextLengthError):
        cold.prepare(
            Request(messages=[user(*[saved(Image.new("1", (1024, 1024)))] * (cold.context_length // 1024))])
        )


def test_a_bad_image_is_refused_when_new_and_a_note_when_old(cold):
    with pytest.raises(RequestError, match=r"messages\[0\].content\[0\] is a damaged PNG"):
        cold.chat([user(ONE[:-40])])
    history = [user(ONE[:-40], "<|image_pad|>"), {"role": "assistant", "content": "."}, user("Hello")]
    prompt = cold.prepare(Request(messages=history)).prompt
    assert "[Image left out" in cold.tokenizer.decode(prompt.tokens) and not prompt.images
    with load(images=False) as blind, pytest.raises(RequestError, match="--no-images"):
        blind.chat([user(ONE)])
