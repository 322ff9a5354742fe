"""Finds what a kernel accesses, and between which threads each value passes. It changes nothing."""
