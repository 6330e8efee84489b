"""The former import path of `hybrid.models.config`."""

from hybrid.models.config import Config
from hybrid.models.registry import HYBRIDS, SEEING, is_head_file, read_config

__all__ = ["HYBRIDS", "SEEING", "Config", "is_head_file", "read_config"]
