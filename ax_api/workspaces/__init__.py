"""Prepares Workspaces once, in a sandbox, for Tasks to share."""
