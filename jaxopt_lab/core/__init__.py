"""What every method shares: the driver loop, results, batching and derivatives."""
