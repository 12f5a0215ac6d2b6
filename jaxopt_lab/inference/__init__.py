"""What the curvature at a point says: its kind, and the uncertainty of an estimate."""
