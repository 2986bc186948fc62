"""Checks the build, then times it beside its peers. Run it as `python -m benchmarks`."""
