"""Moves frames between address spaces and the store."""
