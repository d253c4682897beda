"""Builds images from Dockerfiles. `dockerfile` and `plan` decide what to do, and `builder` does it."""
