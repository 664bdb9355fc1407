"""Checking, writing, executing and rolling back plans."""
