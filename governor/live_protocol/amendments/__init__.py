"""An agent's requests to change a limit, and their review."""
