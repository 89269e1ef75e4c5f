"""One call of a Trainer: resuming, weighting batches, and epoch metrics."""
