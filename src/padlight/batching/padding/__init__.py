"""Making a padded batch from a table of graphs, and cutting it to its real rows again."""
