"""What a protocol would have done to past runs."""
