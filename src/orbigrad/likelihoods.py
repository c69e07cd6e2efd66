"""Negative log-likelihoods with their exact Fisher metric."""

from orbigrad.problems.likelihoods import bernoulli, categorical, gaussian, poisson

__all__ = ["bernoulli", "categorical", "gaussian", "poisson"]
