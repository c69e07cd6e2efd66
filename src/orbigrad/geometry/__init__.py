"""Rank, error bars, invariance and singular points."""
