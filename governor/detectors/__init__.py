"""Finds secrets and personal data in text. Each search takes time in proportion to the length of the text."""
