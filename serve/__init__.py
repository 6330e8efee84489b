"""The HTTP server: it queues requests for its models, and each protocol encodes their events."""
