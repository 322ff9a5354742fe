"""The IR operations, their script spelling and their PTX."""
