"""Proofs that a periodic orbit exists and attracts: search in JAX, prove in ball arithmetic."""
