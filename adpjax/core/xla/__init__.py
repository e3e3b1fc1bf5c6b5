"""Every concession to XLA: fused kernels, compiled programs, placement and lanes."""
