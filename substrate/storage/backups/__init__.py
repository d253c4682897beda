"""Backups of the records: their file, their pins, and restoring one. docs/store.md has the format."""
