"""Has moved to `hybrid.text.prompt`."""

from hybrid.text.prompt.template import MAX_CHARACTERS as MAX_CHARACTERS
from hybrid.text.prompt.template import MAX_SECONDS as MAX_SECONDS
