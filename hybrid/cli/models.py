"""Implements the verbs that fetch, describe, convert and delete models. None of them loads one."""

from argparse import Namespace
from dataclasses import asdict

from hybrid import hub
from hybrid.cli import flags, terminal
from hybrid.display import format_bytes
from hybrid.hub.names import tower_beside
from hybrid.modelfile.describe import describe, report
from hybrid.modelfile.weights import read_weights
from hybrid.runtime import footprint
from hybrid.settings import DRAFT_MODES


def pull(args: Namespace) -> None:
    terminal.say(str(hub.pull(args.model, args.offline, args.images)))


def list_models(args: Namespace) -> None:
    models = hub.local_models()
    if args.json:
        terminal.say_json([asdict(model) | {"path": str(model.path)} for model in models])
        return
    rows = [("NAME", "SIZE", "SOURCE", "VISION")]
    rows += ((m.name, format_bytes(m.size), m.source, "yes" if m.vision else "") for m in models)
    width = max(len(row[0]) for row in rows)
    for name, size, source, vision in rows:
        terminal.say(f"{name:<{width}}  {size:>10}  {source:<11}  {vision}".rstrip())
    for name, kept in hub.unfinished().items():
        terminal.note(f"{name} is unfinished, at {format_bytes(kept)}: pull goes on with it, rm deletes it.")


def remove(args: Namespace) -> None:
    terminal.say(f"Removed {args.model}, which frees {format_bytes(hub.remove(args.model))}.")


def inspect(args: Namespace) -> None:
    facts = describe(*hub.peek_with_tower(args.model, flags.settings_of(args)))
    if args.json:
        terminal.say_json(facts)
    else:
        terminal.say(report(facts, args.tensors))


def plan(args: Namespace) -> None:
    settings = flags.settings_of(args)
    file, tower = hub.peek_with_tower(args.model, settings)
    needs = footprint.plan(read_weights(file), settings, tower)
    if settings.gpu or settings.backend == "cuda":
        terminal.complain("the plan is for this machine's main memory, not its GPU's", "warning")
    if settings.draft not in DRAFT_MODES:
        terminal.complain(f"the plan leaves out the draft model; add that of {settings.draft}", "warning")
    if args.json:
        terminal.say_json(asdict(needs))
    else:
        terminal.say(footprint.report(needs))


def convert(args: Namespace) -> None:
    from hybrid.convert import convert, convert_tower  # the other verbs do without its libraries

    folder = hub.safetensors_folder(args.source, args.offline)
    convert(folder, args.out, args.type)
    terminal.say(f"Wrote {args.out}, {format_bytes(args.out.stat().st_size)}.")
    if args.images and convert_tower(folder, mmproj := tower_beside(args.out), args.type):
        terminal.say(f"Wrote {mmproj}, {format_bytes(mmproj.stat().st_size)}: its vision tower.")
