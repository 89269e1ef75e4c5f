"""A function's forward and backward passes as two graphs."""
