"""Locks a sandbox's sources, policy and tools, and refuses any drift from them."""
