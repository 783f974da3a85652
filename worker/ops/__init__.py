"""The operations that models are written in: `native` on our kernels, `reference` on torch."""
