"""A protocol inferred from past runs."""
