"""The DOT format of plans: reading, writing and structural checks."""
