"""Rewrites of a traced graph for Inductor. They make it faster or safer, and change its results by rounding at most."""
