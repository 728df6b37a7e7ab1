"""The policy language: reading, checking, merging and writing it."""
