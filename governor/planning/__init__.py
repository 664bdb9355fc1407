"""Plans: their format, and the checks that come before any step runs."""
