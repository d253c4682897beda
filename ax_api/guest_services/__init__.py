"""AX's guest services, through which its own `ax ssh` runs commands in a Task that has `debug`."""
