"""GLM's families."""
