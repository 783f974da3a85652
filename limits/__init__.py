"""Bounds on what a request or a child process may take, and on who may call."""
