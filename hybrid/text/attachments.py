"""Has moved to `hybrid.text.prompt`."""

from hybrid.text.prompt.attachments import Attachments as Attachments
