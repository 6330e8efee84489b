"""Keeps checkpoints of a sequence's state in memory and on disk, so that no prompt is prefilled twice."""

from hybrid.cache.folder import disk_clear, disk_info
from hybrid.cache.key import cache_key
from hybrid.cache.prefix_cache import PrefixCache

__all__ = ["PrefixCache", "cache_key", "disk_clear", "disk_info"]
