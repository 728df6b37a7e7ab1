"""The software that the host has installed: where its files are, and which of them are fit to show."""
