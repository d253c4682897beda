"""The template behind the `e2b-code-interpreter` package. `sandbox/` is what runs inside it."""
