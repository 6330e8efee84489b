"""Finds the family of a model's file."""

from hybrid.modelfile.config import HYBRIDS, SEEING, is_head_file, read_config

__all__ = ["HYBRIDS", "SEEING", "is_head_file", "read_config"]
