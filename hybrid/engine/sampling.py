"""Picks a token from a row of logits: penalties and bias, then temperature, top-k, top-p and min-p."""

import hashlib
import itertools
import math
import secrets
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from hybrid.events import Score
from hybrid.kernels.tensor import Floats, Ids
from hybrid.request import Sampling

REPEAT_RANGE = 64  # how far back the repetition penalty looks, unless told
COLDEST = 1e-5  # a lower temperature is greedy
BLOCK = 2048  # the vocabulary is searched and summed in pieces of about this size
ROUGH = 1.0616  # the most by which a chord between two powers of two lies above the curve
ROUGH_ATTEMPTS = 4
GUESSED = 40  # a drafter's likeliest tokens that the sampler's settings are applied to
LOWEST = float(np.finfo(np.float32).min)


class Sampler:
    """Picks the tokens of one choice. A pick depends only on the logits, the context and the seed.

    Under top-k it takes the greatest logit after adding Gumbel noise, which is an exact draw. The noise
    depends on the position and the token's id alone, so a drafter that adds it too agrees more often.
    """

    def __init__(self, sampling: Sampling, choice: int, prompt_length: int) -> None:
        self.sampling, self.prompt_length = sampling, prompt_length
        seed = secrets.randbits(64) if sampling.seed in (None, -1) else sampling.seed
        self.key = f"{seed} {choice}"
        self.biased = np.array(list(sampling.logit_bias), np.intp)
        self.biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self.repeats = sampling.repeat_penalty not in (None, 1)
        self.counts = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self.adjusts = self.repeats or self.counts or len(self.biased) > 0
        greedy = (sampling.temperature or 0) < COLDEST or sampling.top_k == 1 or sampling.top_p == 0
        self.temperature = 0.0 if greedy else sampling.temperature or 0.0

    def pick(self, logits: Floats, context: Ids, mask: Callable[[Floats], None] | None = None) -> int:
        """Picks the token after `context`, leaving `logits` unchanged. `mask` sets forbidden ones to -inf."""
        if mask or self.adjusts:
            logits = self._adjust(logits.copy(), context)
            if mask:
                mask(logits)
        if not (temperature := self.temperature):
            return int(logits.argmax())
        if top_k := self.sampling.top_k:
            ids = likeliest(logits, min(top_k, len(logits)))
            return int(ids[self._add_noise(ids, logits[ids], len(context)).argmax()])
        top_p, min_p = self.sampling.top_p or 1.0, self.sampling.min_p or 0.0
        uniforms = self._uniforms(len(context))
        if not min_p or top_p < 1:
            return draw_unlimited(logits, temperature, top_p, min_p, uniforms)
        # Without top-p, the mass of the tokens that min-p rules out is not needed.
        (ids,) = (logits >= logits.max() + temperature * math.log(min_p)).nonzero()
        return int(ids[draw_nucleus(exponentials(logits[ids], temperature), top_p, min_p, uniforms)])

    def guess(self, ids: Ids, logits: Floats, context: Ids) -> tuple[int, float]:
        """Guesses the pick after `context` from a drafter's logits for `ids`, and gives its confidence.

        The confidence, up to 1, is how far the guess leads the other tokens once the noise has been added.
        """
        best = likeliest(logits, min(GUESSED, len(logits)))
        ids, logits = ids[best], logits[best]
        if self.adjusts:
            whole = np.zeros(max(ids.max(), context.max(), self.biased.max(initial=0)) + 1, np.float32)
            whole[ids] = logits
            order = np.argsort(-self._adjust(whole, context)[ids], kind="stable")
            ids, logits = ids[order], whole[ids[order]]
        if self.temperature and (top_k := self.sampling.top_k):
            logits = self._add_noise(ids[:top_k], logits[:top_k], len(context))
        return int(ids[logits.argmax()]), 1 / float(exponentials(logits, 1).sum())

    def _add_noise(self, ids: Ids, logits: Floats, position: int) -> Floats:
        """Applies temperature, top-p, min-p and the noise to tokens that are sorted from the likeliest down.

        The result has only the tokens that qualify, which are the first.
        """
        scaled = (logits.astype(np.float64) - logits[0]) / self.temperature
        weights = np.exp(scaled)
        mass = weights.cumsum()
        last = min(int(mass.searchsorted((self.sampling.top_p or 1.0) * mass[-1])), len(mass) - 1)
        count = np.count_nonzero(weights >= max(weights[last], self.sampling.min_p or 0.0))
        noisy: Floats = scaled[:count] + gumbel(self._hash(position, 0), ids[:count])
        return noisy

    def _hash(self, position: int, attempt: int) -> int:
        """Returns 48 random bits that depend on the position, so that drafts cannot shift them."""
        return int.from_bytes(
            hashlib.blake2b(f"{self.key} {position} {attempt}".encode(), digest_size=6).digest()
        )

    def _uniforms(self, position: int) -> Iterator[float]:
        return (self._hash(position, attempt) / 2**48 for attempt in itertools.count())

    def _adjust(self, logits: Floats, context: Ids) -> Floats:
        """Applies the penalties and the bias in place.

        Where an id repeats in an indexed assignment NumPy keeps the last value, so its newest occurrence
        counts.
        """
        s = self.sampling
        if self.repeats:
            ids, weights = self._window(context, REPEAT_RANGE if s.repeat_last_n is None else s.repeat_last_n)
            factors, values = 1 + ((s.repeat_penalty or 1) - 1) * weights, logits[ids]
            logits[ids] = np.where(values > 0, values / factors, values * factors)
        if self.counts:
            reply = context[self.prompt_length :]
            ids, weights = self._window(reply, -1 if s.repeat_last_n is None else s.repeat_last_n)
            logits[ids] -= (s.presence_penalty or 0) * weights
            np.subtract.at(logits, ids, (s.frequency_penalty or 0) * weights)
        logits[self.biased] += self.biases
        return logits

    def _window(self, tokens: Ids, size: int) -> tuple[Ids, Floats]:
        """Returns the last `size` tokens (-1: all), and their weights, which fall with age by the slope."""
        size = len(tokens) if size < 0 else size
        tokens = tokens[max(0, len(tokens) - size) :]
        ages = np.arange(len(tokens) - 1, -1, -1, dtype=np.float32)
        return tokens, np.maximum(0, 1 - ages * np.float32((self.sampling.repeat_slope or 0) / max(size, 1)))


def gumbel(key: int, ids: Ids) -> NDArray[np.float64]:
    """Returns Gumbel noise for each token id, from that element of the SplitMix64 stream that `key` seeds."""
    bits = ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2**52
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise


def likeliest(logits: Floats, count: int) -> Ids:
    """Returns the ids of the `count` greatest finite logits, greatest first, the lower id first in a tie.

    With the logits laid out as a table, those can lie only in the `count` columns with the greatest maxima,
    or in the incomplete last row. Finding the maxima takes one pass, where partitioning the vocabulary takes
    many.
    """
    width, floor = max(BLOCK, 4 * count), LOWEST
    whole = len(logits) // width * width
    ids = np.arange(whole, len(logits))
    if whole:
        maxima = logits[:whole].reshape(-1, width).max(axis=0)
        floor = max(floor, np.partition(maxima, -count)[-count])
        ids = np.append(np.arange(0, whole, width)[:, None] + (maxima >= floor).nonzero()[0], ids)
    ids = ids[logits[ids] >= floor]
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]


def exponentials(logits: Floats, temperature: float) -> Floats:
    """Returns the softmax's numerators, scaled so that the likeliest token weighs 1."""
    weights: Floats = logits - logits.max()
    if temperature != 1:
        weights *= np.float32(1 / temperature)
    return np.exp(weights, out=weights)


def rough_exponentials(logits: Floats, best: float, temperature: float) -> Floats:
    """Returns a fast upper bound of `exponentials`: at most ROUGH times too large, but at least 2⁻⁶⁴.

    A number written into a float's bits, with its whole part in the exponent field, approximates 2 to that
    power. The result is padded with zeros to whole blocks.
    """
    padded = np.empty(-(-len(logits) // BLOCK) * BLOCK, np.float32)
    padded[len(logits) :] = 0
    bits = np.subtract(logits, np.float32(best), out=padded[: len(logits)])
    bits *= np.float32(2**23 / math.log(2) / temperature)
    if bits.min() < -(64 << 23):
        bits.clip(-(64 << 23), 0, out=bits)
    whole = bits.view(np.int32)
    np.copyto(whole, bits, casting="unsafe")
    whole += 127 << 23
    return padded


def draw_unlimited(
    logits: Floats, temperature: float, top_p: float, min_p: float, uniforms: Iterator[float]
) -> int:
    """Draws as `draw_nucleus` does, but mostly without the exponentials of a whole vocabulary.

    This is rejection sampling: the rough weights propose a token, and its true weight accepts or rejects it,
    so the draw is exact. The rough weights also decide whether it is in the nucleus, unless it lies near the
    edge.
    """
    best = float(logits.max())
    rough = rough_exponentials(logits, best, temperature)
    sums = block_sums(rough)
    for _ in range(ROUGH_ATTEMPTS):
        index = draw(rough, sums, next(uniforms))
        weight = math.exp((float(logits[index]) - best) / temperature)
        if weight < min_p or weight <= next(uniforms) * rough[index]:
            continue
        if weight == 1 or weight > (1 - top_p) * sums.sum():
            return index
        (heavy,) = (sums > rough[index]).nonzero()  # no other block can hold a better token
        blocks = rough.reshape(-1, BLOCK)[heavy].ravel() if 2 * len(heavy) < len(sums) else rough
        share = np.einsum("i,i", blocks, blocks > rough[index]) / sums.sum()
        if top_p / ROUGH < share < top_p * ROUGH and (1 - top_p) / ROUGH < 1 - share < (1 - top_p) * ROUGH:
            exact = exponentials(logits, temperature)
            share = (exact * (logits > logits[index])).sum() / exact.sum()
        if share < top_p:
            return index
    return draw_nucleus(exponentials(logits, temperature), top_p, min_p, uniforms)


def draw_nucleus(weights: Floats, top_p: float, min_p: float, uniforms: Iterator[float]) -> int:
    """Draws an index under top-p and min-p, without sorting.

    An index qualifies if it weighs at least `min_p`, and the heavier ones hold less than `top_p` of the mass.
    A draw that does not qualify rules out all that weigh no more, and is repeated.
    """
    total = float(weights.sum())
    if min_p:
        weights *= weights >= min_p
    while True:
        uniform = next(uniforms)
        if len(weights) > BLOCK:
            index = draw(weights, block_sums(weights), uniform)
        else:
            index, _ = locate(weights, uniform)
        if weights[index] == 1 or weights[index] > (1 - top_p) * total:
            return index
        weights *= weights > weights[index]
        if weights.sum() < top_p * total:
            return index


def block_sums(weights: Floats) -> Floats:
    whole = len(weights) // BLOCK * BLOCK
    return np.append(np.einsum("ij->i", weights[:whole].reshape(-1, BLOCK)), weights[whole:].sum())


def draw(weights: Floats, sums: Floats, uniform: float) -> int:
    """Inverts the cumulative weight: first over the blocks, then within the one that was hit."""
    block, uniform = locate(sums, uniform)
    return block * BLOCK + locate(weights[block * BLOCK : (block + 1) * BLOCK], uniform)[0]


def locate(weights: Floats, uniform: float) -> tuple[int, float]:
    """Returns the index whose share of [0, 1) holds `uniform`, and how far into that share it lies."""
    edges = weights.cumsum(dtype=np.float64)
    target = min(uniform, 1 - 2**-48) * edges[-1]
    index = int(edges.searchsorted(target, side="right"))
    return index, float((target - (edges[index - 1] if index else 0)) / weights[index])


def score(logits: Floats, token: int, alternatives: int) -> Score:
    """Returns the model's own log-probabilities, before any penalty, temperature or grammar."""
    top = likeliest(logits, alternatives).tolist() if alternatives > 1 else [int(logits.argmax())]
    weights = logits - logits[top[0]]
    shift = float(logits[top[0]]) + math.log(np.exp(weights, out=weights).sum())
    others = tuple((i, float(logits[i]) - shift) for i in top[:alternatives])
    return Score(token, float(logits[token]) - shift, others)
