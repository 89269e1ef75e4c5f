"""The LightningDataModules that serve padded batches."""
