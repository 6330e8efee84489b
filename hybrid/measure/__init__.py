"""Measures a model's speed and perplexity."""
