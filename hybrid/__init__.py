"""A single-stream runtime for Qwen3.5 hybrid models from GGUF."""

__version__ = "0.1.0"
