"""One module for each kernel mechanism. Shared by every process."""
