"""Says what a plan allows and why, what would allow more, and whether a ceiling holds."""
