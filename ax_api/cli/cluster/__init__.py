"""The commands that set up, start, stop and look after a cluster."""
