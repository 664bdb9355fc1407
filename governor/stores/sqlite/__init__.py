"""The store for one machine: a SQLite file, or the same tables in memory."""
