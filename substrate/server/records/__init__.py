"""Records that the server keeps in Redis beside the scheduler's."""
