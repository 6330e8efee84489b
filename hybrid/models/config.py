"""Holds a model's sizes and switches."""

from hybrid.modelfile.config import Config

__all__ = ["Config"]
