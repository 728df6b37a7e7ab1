"""The files that an environment works in, and the guards of those that are the host's own."""
