"""Governor's adapter for LlamaIndex. Nothing here is public."""
