"""Commands that work on any kind of resource."""
