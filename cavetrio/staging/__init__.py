"""Finds the sources and the interpreter that workers may read, without running them. Runs in the host."""
