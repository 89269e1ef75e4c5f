"""The mixins for a user's module, and ``GraphTask``."""
