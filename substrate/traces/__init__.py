"""Traces: what each Task or traced actor did, as JSON lines."""
