"""Turns a conversation into a prompt's token ids."""

from hybrid.text.prompt.builder import Prompt, PromptBuilder
from hybrid.text.prompt.content import without_media
from hybrid.text.prompt.messages import continues_last_message, with_images

__all__ = ["Prompt", "PromptBuilder", "continues_last_message", "with_images", "without_media"]
