"""Turns messages into token ids, and the model's text into events."""
