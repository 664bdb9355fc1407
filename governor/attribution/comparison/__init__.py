"""Compares a run with a good run of the same request."""
