"""Solvers for damped least-squares systems. They know J only as a linear operator."""
