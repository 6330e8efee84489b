"""Reads a GGUF file into a checked configuration and checked tensors."""
