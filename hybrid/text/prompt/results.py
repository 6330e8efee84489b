"""Matches tool results to their calls. Templates show no ids, so the model goes by order alone."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any

from hybrid.text.prompt.content import as_json

Message = dict[str, Any]

NO_RESULT = "[No result was given for this call.]"
QUOTED_ARGUMENTS = 200  # characters of a call's arguments in the label of a result that is out of turn


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Returns normalised messages, with the results after each assistant's turn in the order of its calls."""
    ordered: list[Message] = []
    calls: list[Message] = []
    known: dict[str, Callable[[], str]] = {}  # gives the label of each call so far, by its id
    for is_assistant, run in groupby(messages, lambda message: message["role"] == "assistant"):
        group = list(run)
        if is_assistant:
            calls = [call for message in group for call in message.get("tool_calls", ())]
            known |= {str(call["id"]): cache(partial(label, call)) for call in calls if call.get("id")}
        elif places := [at for at, message in enumerate(group) if message["role"] == "tool"]:
            results = matched([group[at] for at in places], calls, known)
            for at, result in zip(places, results, strict=False):
                group[at] = result
            group[places[-1] + 1 : places[-1] + 1] = results[len(places) :]
        ordered += group
    return ordered


def matched(
    results: Sequence[Message], calls: Sequence[Message], known: Mapping[str, Callable[[], str]]
) -> list[Message]:
    """Gives each call its result: by id, else by the tool's name, else in order.

    A call without one gets a note if a later result would otherwise take its place.
    """
    placed: dict[int, Message] = {}

    def place(
        waiting: Sequence[Message], of_call: Callable[[Message], Any], of_result: Callable[[Message], Any]
    ) -> list[Message]:
        """Places each result at the first free call with an equal key, and returns the others."""
        free: defaultdict[str, deque[int]] = defaultdict(deque)
        for index, call in enumerate(calls):
            if index not in placed and of_call(call):
                free[str(of_call(call))].append(index)
        left = []
        for result in waiting:
            if indices := free[str(of_result(result))]:
                placed[indices.popleft()] = result
            else:
                left.append(result)
        return left

    left = place(results, lambda call: call.get("id"), call_id)
    late = [r | {"content": f"{known[call_id(r)]()}\n{r['content']}"} for r in left if call_id(r) in known]
    left = [result for result in left if call_id(result) not in known]
    left = place(left, lambda call: call["function"]["name"], lambda r: r.get("name", r.get("tool_name")))
    left = place(left, lambda call: True, lambda result: True)
    gaps = (
        {"role": "tool", "tool_call_id": call.get("id"), "content": NO_RESULT}
        for call in calls[: max(placed, default=-1) + 1]
    )
    return [*(placed.get(index, gap) for index, gap in enumerate(gaps)), *left, *late]


def call_id(result: Message) -> str:
    return str(result.get("tool_call_id", ""))


def label(call: Message) -> str:
    """Names a call, for a result that order cannot explain: a second one, or one for an earlier turn."""
    name, arguments = call["function"]["name"], as_json(call["function"]["arguments"], "messages")
    return f"[From the earlier call to {name[:QUOTED_ARGUMENTS]} with {arguments[:QUOTED_ARGUMENTS]}]"
