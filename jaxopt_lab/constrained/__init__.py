"""Linear, quadratic and nonlinear programs, and support vector machines."""
