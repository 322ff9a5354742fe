"""Writes a planned program as a kernel."""
