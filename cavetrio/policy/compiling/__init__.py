"""Compiles rules to a plan of real paths, and a plan to the plain data that the keeper applies."""
