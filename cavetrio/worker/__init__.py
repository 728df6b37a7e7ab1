"""Runs inside the confinement, beside tool code. Nothing that it sends is trusted."""
