"""Commands that follow or change the state of a Task or actor."""
