"""Takes requests, turns text into tokens and back, and keeps the workers alive. Never torch."""
