"""Qwen's families."""
