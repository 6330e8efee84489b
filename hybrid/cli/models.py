"""Implements the verbs that fetch, describe, convert and delete models. None of them loads one."""

import os
from argparse import Namespace
from dataclasses import asdict, replace

from hybrid import hub
from hybrid.cli import flags, terminal
from hybrid.display import format_bytes
from hybrid.hub import fit, store
from hybrid.hub.names import mmproj_beside
from hybrid.models.describe import describe, report
from hybrid.models.weights import read_weights
from hybrid.runtime import memory
from hybrid.runtime.devices import allows_gpu, wants_gpu, warn_of_gpu_settings
from hybrid.settings import DRAFT_MODES, Settings


def pull(args: Namespace) -> None:
    terminal.say(str(path := hub.pull(args.model, args.offline, args.images, args.force)))
    if store.added_record(path).exists():
        terminal.note("The file stays where it is. `hybrid list` and `hybrid serve` now offer it.")


def list_available(args: Namespace) -> None:
    found = fit.suggestions(Settings())
    rows = ((each.name, each.type, format_bytes(each.size), each.fit) for each in found)
    text = terminal.table(("NAME", "TYPE", "SIZE", "ON THIS MACHINE"), *rows)
    terminal.report(args.json, [*map(asdict, found)], text)
    terminal.note("Sizes are estimates. `hybrid serve plan NAME` gives exact figures, without a download.")


def list_models(args: Namespace) -> None:
    if args.available:
        return list_available(args)
    models = hub.local_models()
    rows = ((m.name, format_bytes(m.size), m.source, "yes" if m.vision else "") for m in models)
    facts = [asdict(model) | {"path": str(model.path)} for model in models]
    terminal.report(args.json, facts, terminal.table(("NAME", "SIZE", "SOURCE", "VISION"), *rows))
    for name, kept in hub.unfinished().items():
        terminal.note(f"{name} is unfinished, at {format_bytes(kept)}: pull goes on with it, rm deletes it.")
    return None


def remove(args: Namespace) -> None:
    freed = hub.remove(args.model)
    if os.path.isfile(os.path.expanduser(args.model)):
        terminal.say(f"Took {args.model} off the list. The file stays.")
    else:
        terminal.say(f"Removed {args.model}, which frees {format_bytes(freed)}.")


def inspect(args: Namespace) -> None:
    facts = describe(*hub.peek_with_vision(args.model, flags.settings_of(args)))
    terminal.report(args.json, facts, report(facts, args.tensors))


def plan(args: Namespace) -> None:
    settings = flags.settings_of(args)
    weights, vision = hub.peek_weights(args.model, settings)
    if weights.head_file:  # a separate MTP head is planned like one inside the model's file
        settings = replace(settings, draft="mtp")
    if not (allows_gpu(settings) if settings.gpu_memory else wants_gpu(settings)):
        warn_of_gpu_settings(settings)
    placement = fit.planned_placement(weights, settings, memory.vision_bytes(vision, settings))
    needs = memory.plan(weights, settings, vision, placement)
    if settings.draft not in DRAFT_MODES:
        needs = with_draft_model(needs, settings)
    heading = f"{placement}.\nIn main memory:\n" if placement.gpu_layers else ""
    facts = asdict(needs) | {"placement": placement.facts()}
    terminal.report(args.json, facts, heading + memory.report(needs))


def with_draft_model(needs: memory.Plan, settings: Settings) -> memory.Plan:
    own = replace(settings, draft="off", context_length=needs.context_length, cache_ram=0, pooling=None)
    draft = memory.plan(read_weights(hub.peek(settings.draft, settings.offline)), own)
    terminal.note("The weights, state and KV include the draft model's, as if it ran on the CPU.")
    sums = {name: getattr(needs, name) + getattr(draft, name) for name in ("weights", "state", "kv")}
    total = needs.total + draft.weights + draft.state + draft.kv
    tokens = (needs.available - total + sums["kv"]) * needs.context_length // max(sums["kv"], 1)
    fitting = max(0, min(tokens, needs.context_length))
    return replace(needs, **sums, total=total, fits=total <= needs.available, tokens_that_fit=fitting)


def convert(args: Namespace) -> None:
    from hybrid.convert import convert, convert_mmproj  # the other verbs do without its libraries

    folder = hub.safetensors_folder(args.source, args.offline)
    base = hub.base_folder(folder, args.base, args.offline)
    convert(folder, args.out, args.type, base=base)
    terminal.say(f"Wrote {args.out}, {format_bytes(args.out.stat().st_size)}.")
    if args.images and convert_mmproj(folder, mmproj := mmproj_beside(args.out), args.type, base=base):
        terminal.say(f"Wrote {mmproj}, {format_bytes(mmproj.stat().st_size)}: its vision encoder.")
