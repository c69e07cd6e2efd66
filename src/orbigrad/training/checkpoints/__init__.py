"""A training run in a file."""
