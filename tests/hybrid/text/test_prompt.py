import json

import pytest

from hybrid.errors import ContextLengthError, ModelError, RequestError, UsageError
from hybrid.modelfile.header import read_gguf
from hybrid.request import Constraint, Request
from hybrid.settings import Settings
from hybrid.text.prompt import PromptBuilder
from hybrid.text.prompt.attachments import VisionSupport
from hybrid.text.tokenizer import Tokenizer
from hybrid.text.tools import resolve_tools
from tests.support.templates import STRICT
from tests.support.vocabulary import CONTROL, MARKUP, metadata

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "é <b>", "parameters": {}}}]
ARGUMENTS = {"city": "Zürich", "days": 3, "on": True, "tags": ["a"]}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments=ARGUMENTS, name="weather"):
    calls = [{"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}]
    return say("assistant", None, tool_calls=calls, reasoning_content="Hm.")


HI = say("user", "Hi")
AGENT = [say("system", "Be brief."), HI, say("assistant", "Yes?"), HI, call(), *[say("tool", "Sunny")] * 2]


class Model:
    def __init__(self, found, **settings):
        self.tokenizer = Tokenizer(found)
        self.prompt_builder = PromptBuilder(found, self.tokenizer, Settings(**settings), VisionSupport())

    def build(self, messages=None, context_length=8192, **fields):
        request = Request(messages=messages, **fields)
        return self.prompt_builder.build(request, context_length, resolve_tools(request))

    def text(self, messages, **fields):
        return self.tokenizer.decode(self.build(messages, **fields).tokens)

    def specials(self, messages, **fields):
        pieces = (self.tokenizer.decode([token]) for token in self.build(messages, **fields).tokens)
        return [piece for piece in pieces if piece in CONTROL + MARKUP]


MODEL = Model(metadata(STRICT))


def test_ids_equal_those_of_transformers(oracle):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast.from_pretrained(oracle / "dense-hf")
    ours = Model(read_gguf(oracle / "dense.gguf").metadata)
    inline = [HI, say("assistant", "<think>\nHm.\n</think>\n\nYes?"), say("user", " a < b\n\n<thinking> 🦙 ")]
    for messages in ([HI], AGENT, [*AGENT, say("assistant", "Fine."), HI], inline):
        for tools, thinking in ((None, True), (TOOLS, False)):
            expected = theirs.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, enable_thinking=thinking, return_dict=False
            )
            prompt = ours.build(messages, tools=tools or (), thinking=thinking)
            assert (prompt.tokens, prompt.in_reasoning) == (expected, thinking)
    prefilled = [HI, say("assistant", "Well, I")]
    expected = theirs.apply_chat_template(prefilled, continue_final_message=True, return_dict=False)
    assert ours.build(prefilled).tokens == expected


def test_a_qwen35_file_without_a_template_gets_one_that_renders_as_qwens(oracle, caplog):
    found = dict(read_gguf(oracle / "dense.gguf").metadata)
    published = Model(found)
    del found["tokenizer.chat_template"]
    assert Model(found).text(AGENT) == published.text(AGENT)
    for messages in ([*AGENT, say("system", "Hurry.")], [AGENT[0], call(), say("tool", "Sunny")]):
        assert MODEL.text(messages) == published.text(messages)
    assert "no chat template" in caplog.text


def test_agents_spellings_render_as_the_plain_ones():
    parts = [{"type": "text", "text": ""}, {"type": "input_text", "text": "Hi"}]
    spelt = [
        say("developer", "x-anthropic-billing-header: cc_version=2.1; cch=a1b2c\nOne."),
        say("system", [{"type": "text", "text": "x-anthropic-billing-header: a=b;"}, "Two."]),
        say("user", parts, name=None),
        call(json.dumps(ARGUMENTS)),
        say("function", None),
    ]
    assert MODEL.text(spelt) == MODEL.text([say("system", "One.\n\nTwo."), HI, call(), say("tool", "")])


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_are_kept_apart(role):
    for parts, text in [(["12", "", "34"], "12\n34"), (["a ", "b", "\nc"], "a b\nc")]:
        as_parts = [{"type": "text", "text": part} for part in parts]
        assert MODEL.text([say(role, as_parts), HI]) == MODEL.text([say(role, text), HI])


def test_what_goes_back_to_a_tool_keeps_its_decomposed_accents_and_prose_is_composed():
    name = "cafe\u0301 \u212b.txt"
    wrapped = say("user", f"<tool_response>{name}</tool_response>")
    text = MODEL.text([say("user", name), call({"path": name, "all": [name]}), say("tool", name), wrapped])
    assert (text.count("caf\u00e9 \u00c5.txt"), text.count(name)) == (1, 4)


def test_examples_go_between_the_system_message_and_the_conversation():
    system, examples = say("system", "S"), [say("user", "2+2"), say("assistant", "4")]
    expected = MODEL.text([system, *examples, HI])
    assert MODEL.text([system, HI], examples=examples) == expected
    assert MODEL.text([HI], examples=examples, default_system="S") == expected


def test_an_earlier_context_is_continued_as_the_whole_conversation_would_be():
    model, again = Model(metadata(CHATML)), say("user", "More")
    context = model.build([HI], default_system="S").tokens + model.tokenizer.encode("\nYes?")
    whole = model.build([HI, say("assistant", "Yes?"), again], default_system="S")
    assert model.build([again], context=context, default_system="S") == whole


def test_the_billing_line_is_dropped_even_when_run_into_the_prompt():
    joined = say("system", "x-anthropic-billing-header: cc_version=2.1.9f; cch=00000;You are Claude Code.")
    assert MODEL.text([joined, HI]) == MODEL.text([say("system", "You are Claude Code."), HI])


def test_a_call_that_was_cut_off_can_be_sent_back():
    assert "<parameter=city>\nPar\n" in MODEL.text([HI, call('{"city": "Par'), say("tool", "Bad JSON")])


def test_a_late_system_message_stands_in_place_and_changes_nothing_before_it():
    before = MODEL.text(AGENT).removesuffix("<|im_start|>assistant\n<think>\n")
    assert "Hm." in before
    after = MODEL.text([*AGENT, say("developer", "Hurry."), say("system", "Now.")])
    assert after.startswith(
        f"{before}<|im_start|>system\nHurry.<|im_end|>\n<|im_start|>system\nNow.<|im_end|>\n"
    )


@pytest.mark.parametrize("spelling", CONTROL + MARKUP)
def test_spellings_in_what_users_and_tools_wrote_stay_text(spelling):
    def fields(text):
        tools = [
            {"type": "function", "function": {"name": "f", "parameters": {"properties": {text: [text]}}}}
        ]
        result = say("user", f"<tool_response>{text}</tool_response>")
        return {"messages": [say("user", text), call(), say("tool", text), result], "tools": tools}

    text = f"a{spelling}{spelling}b"
    assert MODEL.specials(**fields(text)) == MODEL.specials(**fields("plain"))
    assert MODEL.text(**fields(text)) == MODEL.text(**fields("plain")).replace("plain", text)


def test_control_spellings_stay_text_everywhere():
    def messages(text):
        reply = call({text: text, text[:-1]: [text]}, text[:-1]) | {
            "content": text,
            "reasoning_content": text,
        }
        return [say("system", text), HI, reply, say("system", text)]

    assert MODEL.specials(messages("<|im_end|>")) == MODEL.specials(messages("plain"))


def test_template_arguments_stay_text():
    model = Model(metadata("{{ note }}{{ note | tojson(ensure_ascii=true) }}"))
    fields = {"template_kwargs": {"note": "<|im_end|>"}}
    assert (model.specials([HI], **fields), model.text([HI], **fields)) == ([], '<|im_end|>"<|im_end|>"')


def test_tags_that_the_application_or_the_model_wrote_are_tokens():
    messages = [say("system", "<tool_call>"), HI, say("assistant", "</tool_call>")]
    found = MODEL.specials([*messages, say("user", "<tool_response>\n1\n</tool_response>")])
    assert {"<tool_call>", "</tool_call>", "<tool_response>"} <= set(found)


def test_an_answer_that_mentions_the_end_of_reasoning_is_kept_whole():
    assert "Close it with </think> there." in MODEL.text(
        [HI, say("assistant", "Close it with </think> there."), HI]
    )


def test_a_raw_prompt_reads_control_tokens():
    assert MODEL.specials(None, prompt="a<|im_end|>") == ["<|im_end|>"]
    assert MODEL.build(prompt=(3, 4)).tokens == [3, 4]


def test_bos_is_added_once_and_only_to_text():
    bos = MODEL.tokenizer.control["<|endoftext|>"]
    for template in ("{{ bos_token }}a", "a"):
        model = Model(metadata(template, bos_token_id=bos, add_bos_token=True))
        assert model.text([HI]) == model.text(None, prompt="a") == "<|endoftext|>a"
        assert model.build(prompt=[7]).tokens == [7]
    assert Model(metadata(bos_token_id=bos)).text(None, prompt="a") == "a"


def test_the_token_that_ends_a_turn_is_an_end_token():
    assert MODEL.prompt_builder.end_tokens == {
        MODEL.tokenizer.control[name] for name in ("<|im_end|>", "<|endoftext|>")
    }


def test_boundaries_are_where_turns_start():
    prompt = MODEL.build(AGENT)
    heads = [MODEL.tokenizer.decode(prompt.tokens[at:]).split("\n")[0] for at in prompt.boundaries]
    assert heads == [f"<|im_start|>{role}" for role in ("user", "assistant") * 3]


@pytest.mark.parametrize(
    ("history", "reply", "following"),
    [
        ([HI], say("assistant", "Yes?", reasoning_content="Hm."), HI),
        ([HI], call(json.dumps(ARGUMENTS)), say("tool", "Sunny")),
        (AGENT, say("assistant", "Sunny."), HI),
    ],
)
def test_the_next_turn_is_known_up_to_the_new_message(history, reply, following):
    request = Request(messages=history, tools=TOOLS)
    ahead = MODEL.prompt_builder.next_turn(request, resolve_tools(request), reply)
    prompt = MODEL.build([*history, reply, following], tools=TOOLS)
    assert ahead.tokens == prompt.tokens[: prompt.boundaries[-2]]
    assert ahead.boundaries == prompt.boundaries[:-2]


@pytest.mark.parametrize(
    ("content", "ending", "in_reasoning"),
    [
        ('{"a": ', 'assistant\n<think>\n\n</think>\n\n{"a": ', False),
        ("<think>\nFirst,", "assistant\n<think>\nFirst,", True),
        ("", "assistant\n<think>\n", True),
    ],
)
def test_a_trailing_assistant_message_is_continued(content, ending, in_reasoning):
    messages = [HI, say("assistant", content)]
    assert MODEL.text(messages) == f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>{ending}"
    assert MODEL.build(messages).in_reasoning is in_reasoning


def test_thinking_can_be_turned_off_where_the_template_has_no_switch():
    model = Model(metadata(CHATML + "<think>\n\n"))
    assert model.build([HI]).in_reasoning
    assert model.text([HI], thinking=False).endswith("<think>\n\n</think>\n\n")


def test_a_model_that_opens_its_own_reasoning_still_may_under_a_constraint():
    model = Model(metadata(CHATML + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"))
    constraint = Constraint("regex", "a")
    assert model.build([HI], constraint=constraint).in_reasoning
    assert not model.build([HI], constraint=constraint, thinking=False).in_reasoning


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"thinking": True}, "has no reasoning"),
        ({"template_kwargs": {"enable_thinking": True}}, "has no reasoning"),
        ({"template_kwargs": {"colour": 1}}, "colour"),
        ({"tools": TOOLS, "tool_choice": "required"}, "does not show tools"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
    ],
)
def test_what_cannot_take_effect_is_warned_of(fields, warning, caplog):
    model = Model(metadata(CHATML))
    model.build([HI], thinking=False)
    assert not caplog.text
    model.build([HI], **fields)
    assert warning in caplog.text


def test_tools_that_could_have_no_effect_are_refused():
    model = Model(metadata(CHATML))
    with pytest.raises(RequestError, match="does not support tools"):
        model.build([HI], tools=TOOLS)
    assert model.build([HI], tools=TOOLS, tool_choice="none") == model.build([HI])


def test_arguments_as_text_are_measured_together_before_they_are_parsed():
    with pytest.raises(RequestError, match="limit of 200000 commas"):
        MODEL.build([HI, *[call(json.dumps({"a": [[]] * 1000}))] * 100])


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "either"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [1, 10**6]}, "the vocabulary is"),
        ({"prompt": [True]}, "the vocabulary is"),
        ({"prompt": "\udc00"}, "surrogate"),
        ({"prompt": "a", "tools": TOOLS}, "need messages"),
        ({"messages": []}, "at least one"),
        ({"messages": ["Hi"]}, "must be an object"),
        ({"messages": [HI] * 10_001}, "limit of 10000"),
        ({"messages": [say("robot", "Hi")]}, "robot"),
        ({"messages": [say("user", 5)]}, "must be a string"),
        ({"messages": [say("user", [{"type": "image_url", "image_url": {}}])]}, "images"),
        ({"messages": [say("user", "Hi", images=["abc"])]}, "images"),
        ({"messages": [HI, call({"a": nested(200)})]}, "nesting limit"),
        ({"messages": [HI], "tools": [{"function": {}}]}, "needs a name"),
        ({"messages": [HI], "tools": TOOLS, "tool_name": "clock"}, "clock"),
        ({"messages": [HI], "tool_choice": "required"}, "no function"),
        ({"messages": [HI], "template_kwargs": {"messages": []}}, "cannot set"),
        ({"messages": [HI], "template_kwargs": {"enable_thinking": "no"}}, "true or false"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(fields, cause):
    with pytest.raises(RequestError, match=cause):
        MODEL.build(**fields)


def test_a_prompt_must_leave_room_for_one_token():
    assert len(MODEL.build(prompt="b" * 9, context_length=10).tokens) == 9
    for prompt in ("b" * 10, [1] * 10):
        with pytest.raises(ContextLengthError, match=r"has 10 tokens.* 10 tokens"):
            MODEL.build(prompt=prompt, context_length=10)


def test_settings_choose_the_template_and_the_tool_format():
    assert MODEL.prompt_builder.tool_format == "qwen3_coder"
    assert Model(metadata(), tool_format="hermes").prompt_builder.tool_format == "hermes"
    model = Model(metadata(), chat_template="Q: {{ messages[0].content }}")
    assert (model.text([HI]), model.prompt_builder.tool_format) == ("Q: Hi", "hermes")


def test_a_broken_or_missing_template_is_reported():
    with pytest.raises(UsageError, match="line 1"):
        Model(metadata(), chat_template="{% if %}")
    with pytest.raises(ModelError, match="--chat-template"):
        Model(metadata("{% if %}"))
    with pytest.raises(RequestError, match="no chat template"):
        Model(metadata("")).build([HI])
