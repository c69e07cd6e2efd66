"""Terms, their sums, and the likelihoods."""
