"""The Python objects that a step reads and writes, and noticing when they change."""
