"""The controller's side of joining."""
