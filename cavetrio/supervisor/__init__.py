"""Runs requests in confined environments. It is trusted, and runs in the host, on the caller's own loop."""
