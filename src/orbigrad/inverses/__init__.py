"""The generalised inverses of the Fisher matrix, and the natural gradient that they define."""
