"""Running kernels on a GPU: `ma.check` and `ma.benchmark`."""
