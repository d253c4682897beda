"""The Python client. Nothing is imported here, so that `endpoint` loads quickly on its own."""
