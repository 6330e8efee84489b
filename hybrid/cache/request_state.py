"""Holds what the cache knows of one request. Several may be running."""

from dataclasses import dataclass

from hybrid.cache import policy


@dataclass(eq=False)
class RequestCacheState:
    number: int = 0  # counts the requests, in order of arrival
    length: int = 0  # of the prompt
    has_images: bool = False  # an image costs far more to prefill than its tokens do
    continuing: bool = False  # whether it resumed from the end of a turn, and so continues a conversation
    one_off: bool = False  # whether it starts a conversation, with few tokens that were not cached
    loaded: int = 0  # the position of the checkpoint that it loaded from disk

    def worth_writing(self, position: int) -> bool:
        """Returns whether the request's checkpoint at this position saves enough prefill to go to disk."""
        costly = self.length >= policy.COSTLY or position >= 2 * policy.COSTLY
        return costly or self.has_images or self.continuing
