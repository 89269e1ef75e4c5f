"""Keeping padding out of layers, losses and metrics."""
