"""The supervisor's end of each link to the sandbox's processes."""
