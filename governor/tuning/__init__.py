"""Protocols that are learned from past runs, tried on them, and changed while agents run."""
