"""The workers: starting them, talking to them, choosing among them, and replacing the dead."""
