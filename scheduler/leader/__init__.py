"""The leading scheduler's in-memory state, and the work that it does.

`wake` decides whether an actor wakes, `placer` where it runs, and `snapshot_commit` commits its snapshot.
"""
