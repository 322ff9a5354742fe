"""Fits kernels to the target: fallbacks, launch limits, the choice of instructions, and their PTX."""
