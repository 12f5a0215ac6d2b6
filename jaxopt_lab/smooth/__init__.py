"""Minimization of smooth functions."""
