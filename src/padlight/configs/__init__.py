"""The config that a checkpoint holds: what may be built from it, and how it differs from another."""
