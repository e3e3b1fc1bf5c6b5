"""Every concession to XLA: fused kernels, compiled programs, and lanes of a `vmap`."""
