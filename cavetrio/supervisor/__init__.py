"""Owns every call. Runs in the host, on trio, and is trusted."""
