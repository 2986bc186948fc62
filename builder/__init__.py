"""Turns the source tree into `build/<variant>/`. Run it as `python -m builder`."""
