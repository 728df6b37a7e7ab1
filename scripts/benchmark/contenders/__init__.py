"""The ways of doing a piece of work. Each is a context manager that yields a function to do it once."""
