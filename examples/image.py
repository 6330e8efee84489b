"""Asks about an image: `python examples/image.py [MODEL]`."""

import sys

from PIL import Image

import hybrid

with hybrid.load(sys.argv[1] if sys.argv[1:] else "demo") as session:
    print(session.chat("What colour is this?", images=[Image.new("RGB", (256, 256), "red")]).text)
