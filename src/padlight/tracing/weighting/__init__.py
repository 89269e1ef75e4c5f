"""Weighting the batches of one update."""
