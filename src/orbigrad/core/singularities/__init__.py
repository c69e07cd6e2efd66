"""Remove the 0·inf and NaN that autodiff produces where the true derivative is finite."""
