"""Turns pictures into the embeddings that stand in for their tokens."""
