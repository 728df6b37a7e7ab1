"""The system calls that a policy allows, and the seccomp filter that they compile to."""
