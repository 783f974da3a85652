"""The back end in torch."""
