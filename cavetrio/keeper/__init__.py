"""Builds and watches the confinement. Runs outside the host, is trusted, and runs no tool code."""
