"""Reads policies and compiles them to plans, without side effects. Runs in the host."""
