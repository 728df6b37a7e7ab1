"""What the processes say to each other. Shared by every process."""
