"""Reads a request of the Responses API, and turns it into the messages and tools of OpenAI's chat."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from hybrid.request import Json
from hybrid.serve.api_error import ApiError
from hybrid.serve.protocols import shared
from hybrid.serve.protocols.encoder import dumps
from hybrid.serve.protocols.openai import ConversationRequest, OutputFormat, ToolReference
from hybrid.serve.protocols.response_store import ResponseStore
from hybrid.serve.protocols.shared import FlatTool
from hybrid.serve.schema import Body, Integer, Items, JsonObject, OneOf, Other, aliased, shown
from hybrid.serve.validation import validate
from hybrid.text.meter import spend

NOT_STORED = (
    "which is not stored: it was made with store false, before a restart, or too long ago; "
    "send the whole history as input"
)
TOOL_SEARCH = "tool_search"
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


STATELESS = "needs a kind of stored state that this server does not keep; send the history as input"


def refuse_state(value: Any) -> Any:
    if value:
        raise ValueError(STATELESS)
    return value


Stateful = Annotated[Any, AfterValidator(refuse_state), Field(description="Not supported; leave it out.")]


class InputPart(Body):
    type: str = Field(
        description="Text is `refusal`, or a type that ends in `text`.", examples=["input_text"]
    )
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None
    logprobs: Any = None


InputText = Annotated[str | Items[InputPart], OneOf()]


class ResponsesFunction(FlatTool):
    type: Literal["function"]
    parameters: JsonObject | None = None


class TextFormat(Body):
    type: Any = None
    syntax: str = ""
    definition: str | None = None


class FreeTextTool(Body):
    """A tool that takes text. The model calls it as a function with one parameter."""

    type: Literal["custom"]
    function_name: str = Field(alias="name")
    description: str | None = None
    format: TextFormat = Field(default_factory=TextFormat)


class ToolSearch(Body):
    """A tool that finds more tools. It is offered to the model if the client runs it."""

    type: Literal["tool_search"]
    execution: str = "server"
    description: str | None = None
    parameters: JsonObject | None = None


class Namespace(Body):
    type: Literal["namespace"]
    namespace: str = Field(alias="name", max_length=256)  # each of its tools' names repeats it
    tools: Items[Annotated[ResponsesFunction | FreeTextTool | Other, OneOf()]] = Field(default_factory=list)


ResponsesTool = Annotated[ResponsesFunction | FreeTextTool | ToolSearch | Namespace | Other, OneOf()]


class InputItem(Body):
    id: Any = None
    status: Any = None


class InputMessage(InputItem):
    type: Literal["message", ""] = "message"
    role: str
    content: InputText = ""


class InputReasoning(InputItem):
    type: Literal["reasoning"]
    content: InputText = ""
    summary: InputText = ""


class InputCall(InputItem):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    function_name: str = Field(alias="name")
    namespace: str | None = None
    arguments: Any = None
    input: Any = None


class InputCallOutput(InputItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Any = Field(default=None, description="Text, or a list of parts.")


class InputTools(InputItem):
    """Tools that join the request's own."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: Items[ResponsesTool] = Field(default_factory=list)


class ItemReference(Body):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"]
    id: str


class OtherItem(InputItem):
    """Any other item. A call to one of OpenAI's own tools, and its output, are shown as a function's."""

    type: str
    call_id: Any = None
    arguments: Any = None
    action: Any = None
    operation: Any = None
    output: Any = None


Input = Annotated[
    InputMessage | InputReasoning | InputCall | InputCallOutput | InputTools | ItemReference | OtherItem,
    OneOf(),
]


class ItemList(Body):
    input: Items[Input]


class TextOptions(Body):
    format: OutputFormat = Field(default_factory=OutputFormat)


class ResponsesRequest(ConversationRequest):
    UNSUPPORTED: ClassVar[dict[str, Any]] = ConversationRequest.UNSUPPORTED | {
        "truncation": "disabled",
        "moderation": None,
    }

    previous_response_id: str | None = None
    store: bool = Field(default=True, description="Whether to keep the reply in memory, for later requests.")
    conversation: Stateful = None
    prompt: Stateful = None
    background: Stateful = None
    input: Annotated[str | Items[Input], OneOf()] | None = None
    instructions: str | None = None
    max_tokens: Integer | None = aliased("max_output_tokens", "max_tokens")
    tools: Items[ResponsesTool] = Field(default_factory=list)
    text: TextOptions = Field(default_factory=TextOptions)
    include: Any = Field(
        default=None, description="A list; only `message.output_text.logprobs` has an effect."
    )

    @classmethod
    def flatten(cls, data: dict[str, Any]) -> None:
        """Also gives a reference its type, which clients may leave out."""
        super().flatten(data)
        for item in data["input"] if isinstance(data.get("input"), list) else ():
            if isinstance(item, dict) and "id" in item and not item.get("type") and "role" not in item:
                item["type"] = "item_reference"


@dataclass(frozen=True)
class Tool:
    """One of the client's tools, and the function that stands for it."""

    type: str
    name: str
    namespace: str | None
    function: Json


class Toolbox:
    """A request's tools, by the names that the model knows them by."""

    def __init__(self, given: Iterable[ResponsesTool]) -> None:
        listed = list(flattened(given))
        self.functions = [tool.function for tool in listed]
        self.by_name = {flat_name(tool.name, tool.namespace): tool for tool in listed}

    def load(self, given: Iterable[ResponsesTool]) -> list[str]:
        """Adds the tools that an item of the history brings, unless they are known. Returns their names."""
        found = {flat_name(tool.name, tool.namespace): tool for tool in flattened(given)}
        new = {name: tool for name, tool in found.items() if name not in self.by_name}
        self.functions += [tool.function for tool in new.values()]
        self.by_name |= new
        return list(found)

    @cached_property
    def index(self) -> dict[tuple[str, str | None], list[str]]:
        """Lists the functions by each way of referring to them. Read it only once all are loaded."""
        index = defaultdict[tuple[str, str | None], list[str]](list)
        for flat, tool in self.by_name.items():
            index["type", tool.type].append(flat)
            index["namespace", tool.namespace].append(flat)
            for name in (tool.name, f"{tool.namespace}.{tool.name}"):
                index["name", name].append(flat)
        return index

    def resolve(self, reference: ToolReference) -> list[str]:
        """Returns the functions that `tool_choice` means. A unique name needs no namespace."""
        if reference.type == TOOL_SEARCH:
            return self.index["type", TOOL_SEARCH]
        named = reference.function or reference
        name = named.need("name", named.function_name)
        if reference.type == "namespace":
            return self.index["namespace", name] or [name]
        if reference.namespace or name in self.by_name:
            return [flat_name(name, reference.namespace)]
        if len(found := self.index["name", name]) > 1:
            raise named.error("name", f"is {shown(name)}, which several namespaces have; add its namespace")
        return found or [name]


def flattened(tools: Iterable[ResponsesTool], namespace: str | None = None) -> Iterator[Tool]:
    for tool in tools:
        match tool:
            case Namespace():
                yield from flattened(tool.tools, tool.namespace)
                continue
            case ResponsesFunction():
                name, description, parameters = tool.function_name, tool.description, tool.parameters
            case FreeTextTool():
                name, description, parameters = tool.function_name, free_text_description(tool), FREE_TEXT
            case ToolSearch(execution="client"):
                name, description, parameters = TOOL_SEARCH, tool.description, tool.parameters
            case _:
                shared.drop_tool(tool)
                continue
        strict = isinstance(tool, ResponsesFunction) and tool.strict
        function = shared.function_tool(flat_name(name, namespace), description, parameters, strict)
        yield Tool(tool.type, name, namespace, function)


def free_text_description(tool: FreeTextTool) -> str:
    paragraphs = [tool.description, "Give the tool's whole text as `input`."]
    if tool.format.definition:
        tool.format.drop("as a constraint; the model is only shown the grammar")
        paragraphs.append(f"It must follow this {tool.format.syntax} grammar:\n{tool.format.definition}")
    return "\n\n".join(filter(None, paragraphs))


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def history(body: ResponsesRequest, store: ResponseStore) -> list[Input]:
    """Returns the whole conversation, with stored items in place of the ids that refer to them."""

    def parsed(items: Sequence[Json], path: str) -> list[Input]:
        spend()
        found = validate(ItemList, {"input": items}).input
        for item in found:
            item.bind(item.given, path)
        return found

    items: list[Input] = []
    if previous := body.previous_response_id:
        if (stored := store.get(previous)) is None:
            message = f"previous_response_id is {shown(previous)}, {NOT_STORED}"
            raise ApiError(400, "previous_response_not_found", message, "previous_response_id")
        items += parsed(stored, "previous_response_id")
    given = (body.input or []) if previous else body.need("input", body.input)
    if isinstance(given, str):
        return items + parsed([{"role": "user", "content": given}], "input")
    seen = {item.given.get("id") for item in items if isinstance(item.given.get("id"), str)}
    for item in given:
        if not isinstance(item, ItemReference):
            items.append(item)
        elif item.id in seen:  # which also keeps a small request from growing without bound
            item.drop("a second reference to an item")
        elif (stored := store.get(item.id)) is None or len(stored) != 1:
            raise item.error("id", f"is {shown(item.id)}, {NOT_STORED}")
        else:
            seen.add(item.id)
            items += parsed(stored, item.path)
    return items


def messages(items: Sequence[Input], tools: Toolbox) -> list[tuple[str, dict[str, Any]]]:
    """Returns the items as messages of OpenAI's chat, each after the path of the item that began it."""
    found: list[tuple[str, dict[str, Any]]] = []

    def turn(item: Body, *absent: str) -> dict[str, Any]:
        """Returns the assistant message to add to: its reasoning, text and calls come as separate items."""
        last = found[-1][1] if found else {}
        if last.get("role") != "assistant" or any(last.get(key) for key in absent):
            found.append((item.path, {"role": "assistant", "content": ""}))
        return found[-1][1]

    def call(item: Body, call_id: str, name: str, arguments: Any) -> None:
        turn(item).setdefault("tool_calls", []).append(shared.tool_call(call_id, name, arguments))

    def result(item: Body, call_id: str | None, output: Any) -> None:
        found.append((item.path, {"role": "tool", "tool_call_id": call_id, "content": output}))

    for item in items:
        match item:
            case InputMessage() if item.role.lower() == "assistant":
                turn(item, "content")["content"] = content(item.content)
            case InputMessage():
                found.append((item.path, {"role": item.role, "content": content(item.content)}))
            case InputReasoning():
                if thought := content(item.content) or content(item.summary):
                    turn(item, "reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
            case InputCall():
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                call(item, item.call_id, flat_name(item.function_name, item.namespace), arguments)
            case InputCallOutput():
                result(item, item.call_id, item.output)
            case InputTools():
                names = tools.load(item.tools)
                if item.call_id:
                    result(item, item.call_id, f"Tools found: {', '.join(names) or 'none'}.")
            case OtherItem(call_id=str(call_id)) if item.type.endswith("_call"):
                arguments = item.arguments or item.action or item.operation
                call(item, call_id, item.type.removesuffix("_call"), arguments)
            case OtherItem() if item.type.endswith("_call_output"):
                result(item, item.call_id or item.given.get("id"), vendor_output(item.output))
            case _ if item is items[-1] and not item.type.endswith("_call"):  # a request, not history
                raise item.error("type", f"is {item.type[:60]}, which is not supported")
            case _:
                item.drop(f"an item of type {item.type}")
    return found


def vendor_output(output: Any) -> Any:
    """Returns the output of one of OpenAI's own tools as content. A screenshot is an image."""
    if isinstance(output, dict) and "image_url" in output:
        return [output | {"type": "input_image"}]
    return output if isinstance(output, str | None) else dumps(output)


def content(given: InputText) -> str | list[Json]:
    """Returns content as `hybrid.text.prompt.content` takes it: empty if it holds nothing."""
    if isinstance(given, str):
        return given
    parts = [part_of(part) for part in given]
    return parts if any(part.get("text") != "" for part in parts) else ""


def part_of(part: InputPart) -> Json:
    if part.type.endswith("text") and part.type != "reasoning_text":
        return {
            "type": "text",
            "text": (part.text or "") if "text" in part.given else part.need("text", None),
        }
    return part.hand_on()
