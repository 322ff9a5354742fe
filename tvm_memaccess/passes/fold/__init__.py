"""Lets one lane do the work of several of a schedule's threads, although they cooperate."""
