"""Prepares a recorded program for a target: its accesses, layouts, warps and rings."""
