"""Rewrites of a traced graph that make it faster, and change its results by rounding at most."""
