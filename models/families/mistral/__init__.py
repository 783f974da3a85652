"""Mistral's families."""
