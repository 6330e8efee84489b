"""Fills in sampling settings: the request's, else the file's, else those that Qwen advises."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hybrid.request import Sampling
from hybrid.validate import SAMPLING_RANGES, fault

log = logging.getLogger(__name__)

NEUTRAL = Sampling(
    min_p=0.0, presence_penalty=0.0, frequency_penalty=0.0, repeat_penalty=1.0, repeat_slope=0.0
)
THINKING = replace(NEUTRAL, temperature=1.0, top_p=0.95, top_k=20)
PLAIN = replace(NEUTRAL, temperature=0.7, top_p=0.8, top_k=20)

PREFIX = "general.sampling."
FILE_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
UNIMPLEMENTED = ("sequence", "mirostat", "xtc_probability")


def file_sampling(metadata: Mapping[str, Any]) -> Sampling:
    """Reads the sampling settings that the file advises. Unusable ones are left out, with a warning."""
    found: dict[str, Any] = {}
    for key, name in FILE_KEYS.items():
        if (value := metadata.get(PREFIX + key)) is None:
            continue
        if wrong := fault(value, SAMPLING_RANGES[name]):
            log.warning("the file's %s%s is not used: it %s", PREFIX, key, wrong)
        else:  # the file holds float32, in which 0.95 is 0.949999988
            found[name] = round(value, 6)
    for key in UNIMPLEMENTED:
        if str(metadata.get(PREFIX + key, 0)) not in ("", "0", "0.0"):
            log.warning("the file's %s%s is not used: it is not implemented", PREFIX, key)
    return Sampling(**found)


def in_force(asked: Sampling, file: Sampling, thinking: bool) -> Sampling:
    """Merges the settings, the request winning. Only `seed` and `repeat_last_n` may still be None."""
    given = {name: value for s in (file, asked) for name, value in vars(s).items() if value is not None}
    return replace(THINKING if thinking else PLAIN, **given)
