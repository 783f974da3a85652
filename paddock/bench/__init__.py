"""A load generator for Paddock's gRPC port and for any OpenAI-style server."""
