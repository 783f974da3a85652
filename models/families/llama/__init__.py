"""Llama, and the families that differ little from it."""
