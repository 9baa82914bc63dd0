"""Checks and times jaxattn beside its peers. Run `python -m benchmarks`."""
