"""The guest's entry point."""

from . import children, loop, procfs
from .actor import Actor
from .channel import Channel


def main() -> None:
    procfs.shrink_cache()
    channel = Channel()
    Actor(channel)
    loop.Task(children.reap())
    loop.run(loop.Task(channel.run()))
