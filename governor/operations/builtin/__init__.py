"""The operations that come with Governor."""
