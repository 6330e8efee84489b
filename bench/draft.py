"""Measures what speculative decoding gains and costs.

Each figure is the median of rounds in which a session that drafts and one that does not take turns.

python -m bench.draft copy               copy and edit, on trained weights; target: 2x
python -m bench.draft overhead MODEL     a reply that no drafter can guess; target: at most 3% slower
python -m bench.draft verify MODEL       verifying 8 tokens against one step; target: 1.5 on the 4B shape
python -m bench.draft sampled            a trained draft model at temperature 1; target: 12% for the cost
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import hybrid
from bench.interleave import race
from hybrid import hub
from hybrid.convert import convert
from hybrid.engine.sampling import Sampler
from hybrid.engine.speculative import Drafting
from hybrid.engine.speculative.cost_model import Measure
from hybrid.measure.speed import timed
from hybrid.models.weights import load_weights
from hybrid.reply import fold
from hybrid.request import Request
from hybrid.runtime.fallback import FallbackRunner
from hybrid.settings import Settings
from hybrid.stream import Stream

TRAINED = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "hf://HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTIONS = [
    "Explain how vaccines work.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "What should I see on a weekend in Lisbon?",
    "A train goes 180 km in 2.5 hours. How long does it need for 450 km? Think step by step.",
    "Draft a polite email that asks for a deadline to be moved.",
    "Compare electric and petrol cars.",
    "How do I bake bread at home?",
]
GUESS_COST, ROW_COST = 0.095, 0.03  # of proposing a token and of verifying it, in steps: an eighth in all
CODE = '''\
def summarise(orders, tax_rate):
    """Return the totals for a list of orders, grouped by customer."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"].strip().lower()
        amount = sum(item["price"] * item["quantity"] for item in order["items"])
        if order.get("discount"):
            amount -= amount * order["discount"] / 100
        totals[customer] = totals.get(customer, 0) + amount * (1 + tax_rate)
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for position, (customer, amount) in enumerate(ranked, start=1):
        print(f"{position:3}. {customer:20} {amount:10.2f}")
    return totals
'''
# The answer is begun for the model, since one of 135M parameters will not make an edit when only told to.
EDIT = [
    {
        "role": "user",
        "content": f"Rename `totals` to `spent`, and change nothing else.\n\n```python\n{CODE}```",
    },
    {"role": "assistant", "content": "```python\n" + CODE[: CODE.index("totals = {}")] + "spent = {}"},
]


def compare(
    model: str | Path,
    args: argparse.Namespace,
    ask: Callable[[hybrid.Session, int], Stream],
) -> None:
    settings: dict[str, Any] = {"threads": args.threads, "backend": args.backend, "cache_disk": 0}
    ratios = []
    with (
        hybrid.load(model, draft="off", **settings) as off,
        hybrid.load(model, draft=args.draft, **settings) as on,
    ):
        print(f"{on.name} on {on.backend} ({on.backend_detail}), drafting {on.drafting}")
        off.finish_loading(), on.finish_loading()
        for turn in range(args.rounds):
            laps = race([ask(off, turn), ask(on, turn)])
            plain, reply = (fold(lap.events) for lap in laps)
            if on.backend == "cpu" and reply.token_ids != plain.token_ids:
                raise SystemExit("drafting changed the reply")
            drafted = reply.choices[0].finished
            rates = [(lap.written - 1) / lap.decode_seconds for lap in laps]
            ratios.append(rates[1] / rates[0])
            print(
                f"{drafted.completion_tokens} tokens: {rates[0]:.1f} tokens/s off, {rates[1]:.1f} on; "
                f"{drafted.accepted_draft_tokens} accepted, {drafted.rejected_draft_tokens} rejected"
            )
        if args.show:
            print(reply.text)
    print(f"speed with drafting: {statistics.median(ratios):.3f}x")


def copy(args: argparse.Namespace) -> None:
    def ask(session: hybrid.Session, turn: int) -> Stream:
        # As raw ids, so that one session is not prefilling ahead while the other is timed.
        prompt = session.prepare(Request(messages=EDIT, thinking=False)).prompt.tokens
        return session.generate(prompt, temperature=0, max_tokens=args.tokens, stop="```", stream=True)

    with tempfile.TemporaryDirectory() as folder:
        model = args.model or Path(folder) / f"SmolLM2-135M-Instruct-{args.type}.gguf"
        if not args.model:
            convert(hub.safetensors_folder(TRAINED, False), model, args.type)
        compare(model, args, ask)


def overhead(args: argparse.Namespace) -> None:
    """Times the worst case: text drawn at random from 64 tokens, so n-grams often match and mislead."""

    def ask(session: hybrid.Session, turn: int) -> Stream:
        alphabet = range(100, 164)
        prompt = np.random.default_rng(turn).choice(alphabet, 1024).tolist()
        even = {"temperature": 50, "top_k": 64, "top_p": 1, "logit_bias": dict.fromkeys(alphabet, 1000)}
        return session.generate(
            prompt, seed=turn, max_tokens=args.tokens, ignore_eos=True, stream=True, **even
        )

    compare(args.model, args, ask)


def sampled(args: argparse.Namespace) -> None:
    """Compares two ways to draft the same sampled replies, by a modelled cost and not by the clock.

    The baseline proposes the draft model's likeliest token, and takes its lengths from the mean acceptance.
    """

    def likeliest(sampler: Sampler, ids: Any, logits: Any, context: Any) -> tuple[int, float]:
        return int(ids[logits.argmax()]), 0.7

    def gain(models: list[Path], guess: Callable[..., tuple[int, float]]) -> tuple[float, list[list[int]]]:
        real_timed, options = Drafting.timed, {"temperature": 1, "top_k": 20, "top_p": 0.95}
        with (
            mock.patch.object(Sampler, "guess", autospec=True, side_effect=guess) as guesses,
            mock.patch.object(Drafting, "timed", lambda d, rows, _: real_timed(d, rows, 1 + ROW_COST * rows)),
            mock.patch("hybrid.engine.speculative.networks.Measure", lambda *_: Fixed(GUESS_COST)),
            hybrid.load(models[0], draft=str(models[1]), threads=args.threads, cache_disk=0) as session,
        ):
            session.finish_loading()
            replies = session.chat(QUESTIONS, seed=1, max_tokens=args.tokens, **options)
        ends = [reply.choices[0].finished for reply in replies]
        tokens = sum(end.completion_tokens - 1 for end in ends)
        steps = tokens - sum(end.accepted_draft_tokens for end in ends)
        print(f"{tokens} tokens in {steps} steps, with {guesses.call_count} guesses")
        return tokens / (steps + (GUESS_COST + ROW_COST) * guesses.call_count), [r.token_ids for r in replies]

    with tempfile.TemporaryDirectory() as folder:
        models = [Path(folder) / name for name in ("model.gguf", "draft.gguf")]
        for name, path in zip((LARGER, TRAINED), models, strict=True):
            convert(hub.safetensors_folder(name, False), path, args.type)
        (before, wanted), (after, replies) = gain(models, likeliest), gain(models, Sampler.guess)
    if replies != wanted:
        raise SystemExit("drafting changed the reply")
    print(f"tokens for the cost of a plain step: {before:.2f} by the likeliest, {after:.2f} as we draft")
    print(f"gain: {after / before - 1:.1%}")


class Fixed(Measure):
    def add(self, sample: float) -> None:
        pass


def verify(args: argparse.Namespace) -> None:
    weights = load_weights(hub.resolve(args.model, False))
    with closing(FallbackRunner(weights, Settings(backend=args.backend, threads=args.threads))) as runner:
        print(f"{args.model} on {runner.backend.name} ({runner.backend.detail})")
        runner.backend.wait()
        runner.extend(list(range(128)))
        for rows in (2, 4, 8, 16):
            steps, ratios, tokens = [], [], list(range(rows))
            for _ in range(3 * args.rounds):
                steps.append(timed(runner.extend, [1]))
                both = timed(runner.verify, tokens) + timed(runner.keep, {0: rows})
                ratios.append(both / steps[-1])
            print(
                f"verifying and committing {rows:2} tokens: {statistics.median(ratios):.2f} single steps "
                f"of {statistics.median(steps) * 1e3:.1f} ms"
            )


def main() -> None:
    tasks = {"copy": copy, "overhead": overhead, "verify": verify, "sampled": sampled}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("model", nargs="?", help=f"for copy, by default {TRAINED}")
    parser.add_argument(
        "--type", default="q8_0", help="the weight type that the default model is converted to"
    )
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=256, help="the longest reply")
    parser.add_argument("--show", action="store_true", help="print the last reply")
    args = parser.parse_args()
    if args.model is None and args.task not in ("copy", "sampled"):
        parser.error(f"{args.task} needs a model")
    tasks[args.task](args)


if __name__ == "__main__":
    main()
