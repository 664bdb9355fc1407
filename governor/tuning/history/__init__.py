"""Past runs, read from a store or from conversation files."""
