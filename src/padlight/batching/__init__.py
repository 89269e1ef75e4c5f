"""From a dataset to fixed-size batches: fields, budget, epoch plan, gathering."""
