"""Runs a file of requests in OpenAI's batch format, and can take up where it stopped."""
