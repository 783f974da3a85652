"""Where blocks and states last beyond the KV cache: in slower memory, and on disk."""
