"""Run each tool call in a fresh, confined Linux worker."""
