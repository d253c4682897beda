"""The authenticated connection between the leading server and each worker."""
