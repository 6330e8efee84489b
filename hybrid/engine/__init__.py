"""Runs requests a step at a time, under the mutex: prefill, then decoding."""
