from dataclasses import replace

import pytest

from hybrid import hub
from hybrid.errors import ContextLengthError, RequestError
from hybrid.modelfile.header import read_model
from hybrid.request import Constraint, Request
from hybrid.settings import Settings
from hybrid.text.frontend import FrontEnd
from hybrid.text.prompt.attachments import Attachments, VisionSupport
from hybrid.text.prompt.messages import continues_last_message, normalise
from hybrid.text.tokenizer import Tokenizer

HI = {"role": "user", "content": "Hi"}
BEGUN = {"role": "assistant", "content": "Once"}
CALL = {"name": "a", "arguments": "{}"}
TOOLS = [{"type": "function", "function": {"name": "a"}}, {"name": "b"}, {"type": "web_search"}]


@pytest.fixture(scope="module")
def file():
    return read_model(hub.resolve("demo", True))


@pytest.fixture(scope="module")
def front_end(file):
    return FrontEnd(file, Settings(context_length=512))


def test_a_header_is_enough_to_prepare_and_to_refuse(front_end):
    prepared = front_end.prepare(Request(messages=[HI]))
    assert prepared.max_tokens == 512 - len(prepared.prompt.tokens)
    with pytest.raises(ContextLengthError):
        front_end.prepare(Request(prompt=[1] * 512))
    with pytest.raises(RequestError, match="cannot be enforced"):
        front_end.prepare(Request(messages=[HI], constraint=Constraint("regex", "(")))


@pytest.mark.parametrize(
    ("choice", "names", "required"),
    [({}, ["a", "b"], False), ({"tool_choice": "none"}, [], False), ({"tool_name": "b"}, ["b"], True)],
)
def test_tool_choice_narrows_what_may_be_called_but_not_what_is_shown(front_end, choice, names, required):
    tools = front_end.prepare(Request(messages=[HI], tools=TOOLS, **choice)).tools
    assert [tool["function"]["name"] for tool in tools.shown] == ["a", "b"]
    assert (list(tools.callable), tools.required) == (names, required)


def test_the_token_that_ends_a_turn_ends_a_reply_though_the_file_does_not_list_it(file):
    tokenizer = Tokenizer(file.metadata)
    end = tokenizer.control["<|im_end|>"]
    metadata = {key: value for key, value in file.metadata.items() if not key.endswith("_token_id")}
    assert end not in Tokenizer(metadata).end_tokens
    assert end in FrontEnd(replace(file, metadata=metadata), Settings()).tokenizer.end_tokens


@pytest.mark.parametrize(
    ("messages", "continued"),
    [
        ([HI, BEGUN], True),
        ([HI, BEGUN | {"tool_calls": [], "function_call": None}], True),
        ([HI, BEGUN | {"tool_calls": [{"function": CALL}]}], False),
        ([HI, BEGUN | {"function_call": CALL}], False),
        ([BEGUN], False),
        ([BEGUN, HI], False),
    ],
)
def test_a_last_message_is_continued_alike_before_and_after_it_is_normalised(messages, continued):
    assert continues_last_message(messages, None) is continued
    assert continues_last_message(normalise(messages, Attachments(VisionSupport())), None) is continued
    assert not continues_last_message(messages, Constraint("regex", "a"))


@pytest.mark.parametrize("role", ["system", "System", "developer"])
def test_a_default_system_message_gives_way_to_the_requests_own(front_end, role):
    own = Request(messages=[{"role": role, "content": "Be brief."}, HI])
    tokens = front_end.prepare(own).prompt.tokens
    assert front_end.prepare(replace(own, default_system="Other.")).prompt.tokens == tokens
    assert front_end.prepare(Request(messages=[HI], default_system="Be brief.")).prompt.tokens == tokens


@pytest.mark.parametrize(
    ("fields", "names", "start"),
    [
        ({"messages": [HI, {"role": "x"}]}, {"messages": "input", "messages[1]": "input[3]"}, "input[3] has"),
        ({"messages": [{"role": "user", "images": ["a"]}]}, {"messages[0]": ""}, "images[0] is"),
        ({"prompt": "a", "max_tokens": -1}, {"max_tokens": "num_predict", "max": "x"}, "num_predict is"),
        ({"prompt": [1] * 600}, {"prompt": "input[2]"}, "input[2]: the prompt has 600"),
    ],
)
def test_an_error_can_be_put_in_the_clients_own_names(front_end, fields, names, start):
    with pytest.raises(RequestError) as caught:
        front_end.prepare(Request(**fields, default_system="Be brief."))
    assert caught.value.param in fields
    caught.value.rename(names)
    assert str(caught.value).startswith(start) and caught.value.path == start.split()[0].rstrip(":")
