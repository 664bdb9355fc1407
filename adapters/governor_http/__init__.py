"""Governs requests to model APIs, whichever client sends them."""
