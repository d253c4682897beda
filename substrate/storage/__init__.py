"""Where the records and snapshots of a cluster are kept."""
