"""Executing, resuming and rolling back a plan."""
