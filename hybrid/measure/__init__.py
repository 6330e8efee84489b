"""Measures a model's speed and perplexity, and examines the machine."""
