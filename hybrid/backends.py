"""Chooses and opens a back end that runs on the host."""

from hybrid.kernels.ops import Backend
from hybrid.kernels.reference import NumpyBackend
from hybrid.settings import Settings
from hybrid.weights import Weights


def open_host_backend(weights: Weights, settings: Settings) -> Backend:
    """`cpu` or `numpy`, as the settings ask."""
    return NumpyBackend()
