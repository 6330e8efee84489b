"""Implements `hybrid perplexity` and `hybrid bench`."""

from argparse import Namespace

from hybrid import hub
from hybrid.cli import flags, terminal
from hybrid.cli.files import read_text
from hybrid.models.weights import load_weights


def perplexity(args: Namespace) -> None:
    from hybrid.measure.perplexity import perplexity, report

    result = perplexity(args.model, read_text(args.file), flags.settings_of(args), args.window, args.against)
    terminal.report(args.json, result, report(result))


def bench(args: Namespace) -> None:
    from hybrid.measure.speed import measure, report

    settings = flags.settings_of(args)
    weights = load_weights(hub.resolve(args.model, args.offline, settings=settings))
    result = measure(weights, settings, args.prompt_tokens, args.decode_tokens, args.depth, args.profile)
    terminal.report(args.json, {"model": args.model} | result, report(result))
