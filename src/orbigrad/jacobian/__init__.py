"""The Jacobian in factored form, and its products."""
