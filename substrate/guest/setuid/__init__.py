"""Makes setuid and setgid programs work under a runsc that ignores those bits, as release 20240729 does.

Processes that start as a user other than root get a mount namespace in which `stub` lies over each such
program (`shadows`). The stub calls the guest, which starts `launcher` to run the real program in its place.
"""
