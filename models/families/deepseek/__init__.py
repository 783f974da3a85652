"""DeepSeek's families, and those with their layers."""
