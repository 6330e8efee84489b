"""Turns any layout in circulation into one set of named tensors, each checked against the model."""

from hybrid.modelfile.weights import Weights, load_weights, read_weights, with_head_file

__all__ = ["Weights", "load_weights", "read_weights", "with_head_file"]
