"""Serves one request at a time under the mutex: prefill, then decoding."""
