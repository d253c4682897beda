"""Runs inside the preparation sandbox, so it uses only the standard library and relative imports."""
