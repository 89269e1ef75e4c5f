"""Steps, and the three forms in which their graphs are gathered: real rows, fixed-size tensors and a padded batch."""
