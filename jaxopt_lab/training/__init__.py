"""Descent on a data set, a batch at a time."""
