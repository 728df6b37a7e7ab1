"""The code that is timed, inside each sandbox and outside."""
