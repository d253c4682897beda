"""Step 1,000 Gymnasium environments in turn in 1 GiB, and check the result against a plain run.

    pip install gymnasium
    python examples/gymnasium_rollouts.py [--environments 1000] [--steps 10] [--connect]

Each environment is a Python actor. Between steps it is frozen if it fits in memory, and else a snapshot.
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import time
import uuid

import gymnasium
from rich.progress import Progress

import substrate

WORKERS, MEMORY = 2, "512Mi"  # For each worker.
IN_FLIGHT = 64


class Rollout:
    """An ordinary class. It draws from the environment's generator and from the global one."""

    def __init__(self, name, seed):
        self.env = gymnasium.make(name)
        self.observation, _ = self.env.reset(seed=seed)

    def step(self):
        lean = int(self.observation[2] > 0)
        action = random.randrange(2) if random.random() < 0.5 else lean
        self.observation, reward, terminated, truncated, _ = self.env.step(action)
        transition = {
            "action": action,
            "observation": self.observation.tolist(),
            "reward": reward,
            "done": terminated or truncated,
        }
        if transition["done"]:
            self.observation, _ = self.env.reset()
        return transition


def in_process(seed, steps):
    random.seed(seed)
    rollout = Rollout("CartPole-v1", seed)
    return [rollout.step() for _ in range(steps)]


async def as_actors(cluster, seeds, steps, progress):
    room = asyncio.Semaphore(IN_FLIGHT)

    async def for_all(work, items, bar):
        async def one(item):
            async with room:
                result = await work(item)
            progress.advance(bar)
            return result

        return await asyncio.gather(*map(one, items))

    def spawn(seed):
        return client.spawn(Rollout, ("CartPole-v1", seed), seed=seed, labels=labels)

    labels = {"rollouts": uuid.uuid4().hex}
    async with cluster as client, contextlib.AsyncExitStack() as cleanup:
        cleanup.push_async_callback(client.delete_actors, labels)
        actors = await for_all(spawn, seeds, progress.add_task("Spawning", total=len(seeds)))
        bar = progress.add_task("Stepping", total=len(seeds) * steps)
        began = time.monotonic()
        turns = [await for_all(lambda actor: actor.call.step(), actors, bar) for _ in range(steps)]
        return [list(trajectory) for trajectory in zip(*turns, strict=True)], time.monotonic() - began


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--environments", type=positive, default=1000)
    parser.add_argument("--steps", type=positive, default=10)
    parser.add_argument("--output", default="gymnasium_rollouts.jsonl")
    parser.add_argument("--connect", action="store_true", help="use a running cluster, not a private one")
    options = parser.parse_args()
    seeds = range(options.environments)

    cluster = substrate.aio.connect() if options.connect else substrate.aio.local(WORKERS, memory=MEMORY)
    with Progress() as progress:
        trajectories, seconds = asyncio.run(as_actors(cluster, seeds, options.steps, progress))
    with open(options.output, "w") as file:
        for seed, trajectory in zip(seeds, trajectories, strict=True):
            print(json.dumps({"seed": seed, "steps": trajectory}), file=file)
    rate = len(seeds) * options.steps / seconds
    print(f"{len(seeds)} environments, {rate:.0f} steps a second: {options.output}")

    if differing := [seed for seed in seeds if trajectories[seed] != in_process(seed, options.steps)]:
        sys.exit(f"These seeds gave other trajectories than in a plain run: {differing}")
    print("Every trajectory equals that of a plain in-process run.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
