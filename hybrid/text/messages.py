"""Has moved to `hybrid.text.prompt`."""

from hybrid.text.prompt.messages import MAX_ARGUMENT_MARKS as MAX_ARGUMENT_MARKS
from hybrid.text.prompt.messages import MAX_MESSAGES as MAX_MESSAGES
from hybrid.text.prompt.messages import continues_last_message as continues_last_message
from hybrid.text.prompt.messages import with_images as with_images
