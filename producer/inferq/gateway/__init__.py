"""A stateless OpenAI-compatible front over a queue."""
