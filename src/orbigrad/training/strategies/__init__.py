"""Which samples each step of `fit` reads: all of them, a new draw, or a minibatch."""
