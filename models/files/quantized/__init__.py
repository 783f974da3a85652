"""Quantized safetensors checkpoints."""
