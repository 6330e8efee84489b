"""Never read a conversation twice: checkpoints of the runner, in memory and on disk."""

from hybrid.cache.folder import disk_clear, disk_info
from hybrid.cache.prompts import PromptCache, default_ram_budget

__all__ = ["PromptCache", "default_ram_budget", "disk_clear", "disk_info"]
