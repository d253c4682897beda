"""The embedded cluster: the servers that `ax up` starts and stops."""
