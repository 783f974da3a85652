"""Reads what a machine is, and what this process was given of it."""
