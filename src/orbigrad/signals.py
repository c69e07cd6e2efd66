"""The signals for the envelope and the carrier of a `Forcing`."""

from orbigrad.dynamics.signals import Signal, constant, cosine, custom, square, triangle

__all__ = ["Signal", "constant", "cosine", "custom", "square", "triangle"]
