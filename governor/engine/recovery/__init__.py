"""What follows a failed attempt: retries, fallbacks and actions."""
