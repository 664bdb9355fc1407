"""Callback handlers, for what wrapping cannot reach."""
