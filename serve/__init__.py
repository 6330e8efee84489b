"""The HTTP server: one worker thread drives the session, and each protocol encodes its events."""
