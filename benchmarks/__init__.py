"""jaxopt_lab beside its peers. Run `python -m benchmarks --help`."""
