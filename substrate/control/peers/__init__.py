"""How a process that does not lead reaches actors: a proxy, or a server for its own calls."""
