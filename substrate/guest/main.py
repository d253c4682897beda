"""The guest's entry point."""

from . import children, loop
from .actor import Actor
from .channel import Channel


def main() -> None:
    channel = Channel()
    Actor(channel)
    loop.Task(children.reap())
    loop.run(loop.Task(channel.run()))
