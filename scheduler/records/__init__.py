"""What outlives a scheduler: actors, snapshot references and leases."""
