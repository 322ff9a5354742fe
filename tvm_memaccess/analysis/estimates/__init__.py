"""Estimates of reuse, occupancy and bank conflicts. They guide speed, and never decide what is legal."""
