"""Linear systems and small dense factorizations."""
