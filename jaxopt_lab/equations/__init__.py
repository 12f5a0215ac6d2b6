"""Nonlinear least squares, roots and fixed points."""
