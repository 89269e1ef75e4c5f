"""The loaders that serve planned batches."""
