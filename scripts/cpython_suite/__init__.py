"""Compares CPython's own tests inside and outside the sandbox."""
