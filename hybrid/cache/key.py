"""Builds the cache key: everything besides the model's bytes and the tokens that decides a checkpoint."""

import json

import numpy as np

from hybrid.cache import records
from hybrid.kernels.ops import Backend
from hybrid.runtime.layout import Layout
from hybrid.version import __version__


def cache_key(layout: Layout, backend: Backend) -> str:
    """Returns a text that two processes share only if their checkpoints are bit-identical."""
    return json.dumps(
        {
            "format": records.VERSION,
            "release": __version__,
            "backend": backend.name,
            "arithmetic": backend.arithmetic,
            "states": layout.states,
            "kv_rows": layout.kv_rows,
            "kv_dtypes": [np.dtype(dtype).str for dtype in layout.kv_dtypes],
        }
    )
