"""Makes actors match Tasks, and Tasks' status match their actors."""
