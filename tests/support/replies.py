"""Replies as Qwen3.5 writes them, each with its right parse. The `scripted_model` fixture writes them."""

from dataclasses import dataclass, field

from tests.support.scripted import REASONING, Script


@dataclass(frozen=True)
class Case:
    plain: str  # the raw reply with thinking off
    content: str = ""
    calls: list[dict] = field(default_factory=list)  # each has a "name" and "arguments"
    reasoning: str = REASONING
    after_reasoning: str = "\n</think>\n\n"

    @property
    def thinking(self):
        """The raw reply with thinking on, which follows the prompt's `<think>` line."""
        return self.reasoning + self.after_reasoning + self.plain


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


def xml_call(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def prose(text, **fields):
    return Case(text, text, **fields)


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("forecast", town=TEXT, hours=NUMBER),
    tool("save", file=TEXT, body=TEXT),
    tool(
        "order",
        postcode=TEXT,
        express={"type": "boolean"},
        items={"type": "array", "items": TEXT},
        gift={"anyOf": [{"type": "object"}, {"type": "null"}]},
    ),
    tool("ping"),
]
LIMA, RIGA = {"town": "Lima", "hours": 6}, {"hours": 12, "town": "Riga"}
CODE = '\twhile n < 9:\n\t\tsay("<b>")\n'

# The key is the last message of the conversation. The parses are those of a request that carries `TOOLS`.
CASES = {
    "greet": prose("Good morning to you."),
    "multibyte": prose("déjà vu, 東京 and 🐙 too"),
    "stop": prose("red green HALT blue", reasoning="Should I say HALT?"),
    "tag in prose": prose("A call opens with <tool_call> and nothing else."),
    "call": Case(xml_call("forecast", **LIMA), calls=[call("forecast", **LIMA)]),
    "two calls": Case(
        f"One moment.\n\n{xml_call('forecast', **LIMA)}\n{xml_call('forecast', **RIGA)}",
        "One moment.",
        [call("forecast", **LIMA), call("forecast", **RIGA)],
    ),
    "no arguments": Case(xml_call("ping"), calls=[call("ping")]),
    "typed": Case(
        xml_call("order", postcode="0150", express="false", items='["tea", "jam"]', gift='{"wrap": 2}'),
        calls=[call("order", postcode="0150", express=False, items=["tea", "jam"], gift={"wrap": 2})],
    ),
    "white space": Case(
        xml_call("save", file="n.py", body=CODE), calls=[call("save", file="n.py", body=CODE)]
    ),
    "call in reasoning": Case(
        xml_call("forecast", **LIMA), calls=[call("forecast", **LIMA)], after_reasoning="\n\n"
    ),
}
SCRIPTS = {message: Script(case.plain, case.thinking) for message, case in CASES.items()}
