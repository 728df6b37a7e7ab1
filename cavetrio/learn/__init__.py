"""Works out a small policy from an observed run."""
