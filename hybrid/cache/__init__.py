"""Never read a conversation twice: checkpoints of the runner, in memory and on disk."""

from hybrid.cache.folder import disk_clear, disk_info
from hybrid.cache.key import cache_key
from hybrid.cache.prompts import PromptCache

__all__ = ["PromptCache", "cache_key", "disk_clear", "disk_info"]
