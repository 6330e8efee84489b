"""The same conversations through every protocol, with the vendors' clients."""

import anthropic
import ollama
import openai
import pytest

from tests.support.protocols import PROTOCOLS, WEATHER, user
from tests.support.replies import CASES, TOOLS

every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
thinking_or_not = pytest.mark.parametrize("thinking", [False, True], ids=["plain", "thinking"])


@every_protocol
@streamed_or_not
@thinking_or_not
def test_the_scripted_cases_parse_right(scripted_url, protocol, stream, thinking):
    for name, case in CASES.items():
        answer = protocol.ask(scripted_url, user(name), TOOLS, thinking, stream)
        assert (answer.reasoning, answer.content, answer.calls, answer.finish) == (
            case.reasoning if thinking else "",
            case.content,
            case.calls,
            protocol.called if case.calls else protocol.stop,
        ), name
        assert len(set(answer.ids)) == len(answer.ids)


@every_protocol
@streamed_or_not
@thinking_or_not
def test_a_tool_round_trip_reads_only_the_result(demo_url, protocol, stream, thinking):
    asked = protocol.ask(demo_url, user("What is the weather in Paris?"), [WEATHER], thinking, stream)
    assert asked.calls == [{"name": "get_weather", "arguments": {"city": "Paris"}}]
    assert bool(asked.reasoning) == thinking
    told = protocol.ask(
        demo_url, [*asked.history, protocol.result(asked, "sunny")], [WEATHER], thinking, stream
    )
    assert (told.content, told.calls, told.finish) == ("The tool says:\nsunny", [], protocol.stop)
    assert told.cached_tokens is None or told.cached_tokens >= asked.prompt_tokens


def test_every_protocol_hands_the_model_the_same_prompt(demo_url):
    lengths = set()
    for protocol in PROTOCOLS.values():
        asked = protocol.ask(demo_url, user("What is the weather in Paris?"), [WEATHER], thinking=True)
        told = protocol.ask(
            demo_url, [*asked.history, protocol.result(asked, "sunny")], [WEATHER], thinking=True
        )
        lengths.add((asked.prompt_tokens, told.prompt_tokens))
    assert len(lengths) == 1


@every_protocol
@streamed_or_not
def test_the_token_limit_is_reported_as_such(demo_url, protocol, stream):
    answer = protocol.ask(demo_url, user("Tell me a story."), stream=stream, limit=8)
    assert answer.content.startswith("Once") and answer.finish == protocol.cut_off


@streamed_or_not
@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        ("chat", openai.BadRequestError, r"maximum context length is 16384 tokens.*has \d+ tokens"),
        ("responses", openai.BadRequestError, r"exceeds the context window.*16384"),
        ("anthropic", anthropic.BadRequestError, r"prompt is too long: \d+ tokens > 16383 maximum"),
        ("ollama", ollama.ResponseError, r"the input length exceeds the context length.*16384"),
    ],
)
def test_an_overlong_prompt_is_refused_in_words_that_clients_know(demo_url, name, error, words, stream):
    with pytest.raises(error, match=words) as raised:
        PROTOCOLS[name].ask(demo_url, user("1 " * 17_000), stream=stream)
    assert raised.value.status_code == 400
