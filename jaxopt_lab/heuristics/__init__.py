"""Searches that need no derivatives, and the spaces that they search."""
