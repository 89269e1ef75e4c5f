"""Neighbour lists that a step builds from coordinates, without a compiled extra."""
