"""The command line. Runs in the host."""
