"""Moves the same arithmetic to better places: other blocks, threads, registers and banks."""
