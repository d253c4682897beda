"""Commands that reach into a sandbox."""
