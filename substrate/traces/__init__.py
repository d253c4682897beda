"""Traces: what each Task or traced actor did, as JSON lines. docs/internals/traces.md has the design."""
