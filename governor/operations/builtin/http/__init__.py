"""`http_get`."""
