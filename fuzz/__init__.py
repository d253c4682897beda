"""Fuzz targets for the parsers. `python -m fuzz TARGET` runs one under atheris."""
