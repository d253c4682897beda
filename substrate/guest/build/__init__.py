"""The file work of a Dockerfile's steps. It is a program in the step's sandbox, and never part of PID 1.

Files travel as a tar stream. A source that is a folder sends its content under `CONTENT/`, and one that is a
file is sent under `NAMED/`, because only the receiver can tell whether its destination is a folder.
"""

CONTENT, NAMED = "content", "named"


class StepError(Exception):
    """Something that the Dockerfile asks for cannot be done."""
