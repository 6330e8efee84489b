"""Has moved to `hybrid.text.prompt`."""

from hybrid.text.prompt.content import without_media as without_media
