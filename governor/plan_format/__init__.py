"""The DOT format of plans: reading and writing it."""
