"""The code interpreter's server. It runs in a sandbox, so it imports nothing else of ours."""
