"""The prefix cache: keeps checkpoints in memory and on disk, so that no prompt is prefilled twice.

A transformer's KV cache can be cut back to any prefix, but a recurrent state cannot. So a prompt resumes only
at a *checkpoint*: a copy of the recurrent states at one position, plus the keys and values (KV) before it.
`policy` chooses the positions, `radix_tree` holds checkpoints in memory, `write_back` chooses which are
written, and `disk` stores those. The package knows token ids, and nothing of text or of running a model.
"""

from hybrid.cache.folder import disk_clear, disk_info
from hybrid.cache.key import cache_key
from hybrid.cache.prefix_cache import PrefixCache

__all__ = ["PrefixCache", "cache_key", "disk_clear", "disk_info"]
