"""Helpers that know nothing of protocols, runs or steps."""
