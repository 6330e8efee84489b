"""The HTTP server: one worker thread drives the session, and each wire format encodes its events."""
