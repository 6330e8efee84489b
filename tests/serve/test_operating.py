"""docs/operating.md states what the code does."""

import re
import threading
from pathlib import Path

import hybrid
from hybrid import validate
from hybrid.serve import body, job_response
from hybrid.serve.options import ServeOptions
from hybrid.serve.protocols import shared
from hybrid.serve.protocols.shared import MAX_BIASES
from hybrid.text import grammar, tokenizer
from hybrid.text.prompt import messages, template
from tests.support.servers import PATIENCE, local_client, serving

MANUAL = (Path(__file__).resolve().parents[2] / "docs" / "operating.md").read_text(encoding="utf-8")


def test_the_stated_limits_are_the_codes():
    stated = [
        float(figure.replace(",", ""))
        for figure in re.findall(r"^\|[^|]+\| ([\d,.]+) \|(?! \d)", MANUAL, re.M)
    ]
    assert stated == [
        ServeOptions.max_queue,
        ServeOptions.max_queue_bytes,
        ServeOptions.max_body,
        body.MAX_NESTING,
        body.MAX_VALUES,
        body.MAX_STRINGS,
        body.MAX_CONTAINERS,
        messages.MAX_ARGUMENT_MARKS,
        body.MAX_DIGITS,
        tokenizer.MAX_BYTES_PER_TOKEN,
        messages.MAX_MESSAGES,
        shared.MAX_PROMPTS,
        validate.MAX_CHOICES,
        validate.MAX_STOPS,
        validate.MAX_STOP_LENGTH,
        validate.MAX_LOGPROBS,
        job_response.MAX_ECHOED,
        MAX_BIASES,
        grammar.MAX_SCHEMA_CHARACTERS,
        template.MAX_SECONDS,
        template.MAX_CHARACTERS,
        shared.MAX_COUNTED,
    ]


def test_the_stated_time_outs_are_the_defaults():
    stated = {flag: float(seconds) for flag, seconds in re.findall(r"`--([\w-]+)` \((\d+) s\)", MANUAL)}
    flags = ("stall-timeout", "drain-timeout", "receive-timeout", "send-timeout", "keep-alive")
    assert stated == {flag: getattr(ServeOptions, flag.replace("-", "_")) for flag in flags}


def test_every_metric_is_explained_and_can_be_scraped_while_the_model_loads():
    loaded = threading.Event()
    with serving(
        lambda: loaded.wait(PATIENCE) and hybrid.load("demo", gpu=False, threads=1), ready=False
    ) as url:
        text = local_client().get(f"{url}/metrics").text
        loaded.set()
    names = {name for name in re.findall(r"# TYPE hybrid_(\w+)", text) if not name.endswith("_created")}
    assert "hybrid_model_loaded 0.0" in text
    assert {name for name in names if f"`{name}" not in MANUAL} == set()
