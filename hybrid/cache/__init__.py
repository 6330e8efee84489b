"""Never read a conversation twice: checkpoints of the runner, in memory and on disk."""

from hybrid.cache.folder import disk_clear, disk_info
from hybrid.cache.prompts import PromptCache

__all__ = ["PromptCache", "disk_clear", "disk_info"]
