"""Periodic forcing, forced descent, verdicts and periodic orbits."""
