"""Continuous batching over a paged KV cache. Only `engine` and `sampler` touch a model."""
