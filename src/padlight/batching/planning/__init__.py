"""Reading a dataset, choosing its padded sizes, and deciding which graphs share a batch."""
