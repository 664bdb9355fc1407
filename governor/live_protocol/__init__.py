"""Protocols that change while an application runs: watched files, pushed versions and amendments."""
