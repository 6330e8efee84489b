"""The pydantic models of every request, reply, stream event and error, in one module for each protocol."""
