"""Measures what speculative decoding gains and costs.

Each figure is the median of rounds in which a session that drafts and one that does not take turns.

python -m bench.draft copy               copy and edit, on trained weights; target: 2x
python -m bench.draft overhead MODEL     a reply that no drafter can guess; target: at most 3% slower
python -m bench.draft verify MODEL       verifying 8 tokens against one step; target: 1.5 on the 4B shape
python -m bench.draft simulate MODEL     a simulation of an MTP head that is right 70% of the time; aim: 1.6x
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

import hybrid
from bench.interleave import race
from hybrid import hub
from hybrid.convert import convert
from hybrid.measure.speed import timed
from hybrid.models.weights import load_weights
from hybrid.reply import fold
from hybrid.request import Request
from hybrid.runtime.fallback import FallbackRunner
from hybrid.session import Events
from hybrid.settings import Settings

TRAINED = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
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
    ask: Callable[[hybrid.Session, int], Events],
    prepare: Callable[[hybrid.Session, hybrid.Session], None] = lambda off, on: None,
) -> None:
    settings: dict[str, Any] = {"threads": args.threads, "backend": args.backend, "cache_disk": 0}
    ratios = []
    with (
        hybrid.load(model, draft="off", **settings) as off,
        hybrid.load(model, draft=args.draft, **settings) as on,
    ):
        print(f"{on.name} on {on.backend} ({on.backend_detail}), drafting {on.drafting}")
        prepare(off, on)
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
    def ask(session: hybrid.Session, turn: int) -> Events:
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

    def ask(session: hybrid.Session, turn: int) -> Events:
        alphabet = range(100, 164)
        prompt = np.random.default_rng(turn).choice(alphabet, 1024).tolist()
        even = {"temperature": 50, "top_k": 64, "top_p": 1, "logit_bias": dict.fromkeys(alphabet, 1000)}
        return session.generate(
            prompt, seed=turn, max_tokens=args.tokens, ignore_eos=True, stream=True, **even
        )

    compare(args.model, args, ask)


def verify(args: argparse.Namespace) -> None:
    weights = load_weights(hub.resolve(args.model, False))
    with closing(FallbackRunner(weights, Settings(backend=args.backend, threads=args.threads))) as runner:
        print(f"{args.model} on {runner.backend.name} ({runner.backend.detail})")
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
    tasks = {"copy": copy, "overhead": overhead, "verify": verify}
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
    if args.model is None and args.task != "copy":
        parser.error(f"{args.task} needs a model")
    tasks[args.task](args)


if __name__ == "__main__":
    main()
