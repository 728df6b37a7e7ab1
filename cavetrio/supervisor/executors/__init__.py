"""What carries a request out: a fresh worker, or a session's interpreter."""
