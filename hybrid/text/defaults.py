"""Fills in sampling settings: the request's, else the file's, else those that Qwen recommends."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hybrid.request import Sampling
from hybrid.validate import SAMPLING_RANGES, fault

log = logging.getLogger(__name__)

NEUTRAL = Sampling(
    min_p=0.0, presence_penalty=0.0, frequency_penalty=0.0, repeat_penalty=1.0, repeat_slope=0.0
)
THINKING = replace(NEUTRAL, temperature=1.0, top_p=0.95, top_k=20)
PLAIN = replace(NEUTRAL, temperature=0.7, top_p=0.8, top_k=20)
PRESENCE_PENALTY = 1.5
# The temperatures and the top-p by which a file's settings are known as Qwen's recipe for a mode.
RECIPES = {True: ((1.0, 0.6), 0.95), False: ((0.7,), 0.8)}
NAME_KEYS = ("general.base_model.0.name", "general.basename", "general.name")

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
    """Reads the sampling settings that the file recommends. Unusable ones are left out, with a warning."""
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


@dataclass(frozen=True)
class RecommendedSampling:
    """A model's sampling defaults in one mode, thinking or not."""

    sampling: Sampling
    presence_penalty: float  # for plain chat only: it harms calls and JSON, which have to repeat tokens

    def in_force(self, asked: Sampling, plain_chat: bool) -> Sampling:
        """Merges the settings, the request winning. Only `seed` and `repeat_last_n` may still be None."""
        if plain_chat and replace(asked, seed=None) == Sampling() and self.sampling.temperature:
            asked = replace(asked, presence_penalty=self.presence_penalty)
        return overlay(self.sampling, asked)


def read_recommended_sampling(
    metadata: Mapping[str, Any], file_name: str, has_modes: bool
) -> dict[bool, RecommendedSampling]:
    """Returns the defaults with thinking on and off. `has_modes`: the template can switch between them."""
    file, version = file_sampling(metadata), qwen_version(metadata, file_name)
    is_qwen = str(metadata.get("general.architecture")).startswith("qwen")
    only = recipe_mode(file) if is_qwen and has_modes else None
    by_mode = {}
    for thinking, base in ((True, THINKING), (False, PLAIN)):
        penalised = version == 5 or (version is not None and not thinking)
        sampling = overlay(base, file) if only in (None, thinking) else base
        by_mode[thinking] = RecommendedSampling(sampling, PRESENCE_PENALTY if penalised else 0.0)
    return by_mode


def recipe_mode(file: Sampling) -> bool | None:
    """Returns whether the file's settings are Qwen's for thinking, or for not thinking. None if neither."""
    modes = [
        thinking
        for thinking, (temperatures, top_p) in RECIPES.items()
        if file.temperature in temperatures or file.top_p == top_p
    ]
    return modes[0] if len(modes) == 1 and file.temperature != 0 else None


def qwen_version(metadata: Mapping[str, Any], file_name: str) -> int | None:
    """Returns 5 for Qwen3.5, 6 for Qwen3.6 and so on, which share an architecture. None for other models."""
    if not str(metadata.get("general.architecture")).startswith("qwen35"):
        return None
    for name in model_names(metadata, file_name):
        if found := re.search(r"(?i)qwen[ _-]?3[._]([5-9])(?![0-9b])", name):
            return int(found[1])
    template = str(metadata.get("tokenizer.chat_template"))
    return 8 if "reasoning_effort" in template else 6 if "preserve_thinking" in template else 5


def model_names(metadata: Mapping[str, Any], file_name: str) -> list[str]:
    return [*(str(metadata.get(key, "")) for key in NAME_KEYS), file_name]


def overlay(base: Sampling, top: Sampling) -> Sampling:
    """Returns `base`, with each setting that `top` gives in place of its own."""
    return replace(base, **{name: value for name, value in vars(top).items() if value is not None})
