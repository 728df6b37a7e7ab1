"""IPython's `!` and `%` syntax in steps. It is imported only once a step has failed to parse as Python."""
