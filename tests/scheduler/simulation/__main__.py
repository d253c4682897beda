"""Run the scheduler under injected faults: python -m tests.scheduler.simulation --seeds 100"""

import argparse
import contextlib
import sys

from tests.scheduler.simulation.load import Load
from tests.scheduler.simulation.proxies import WithProxies
from tests.scheduler.simulation.quotas import WithQuotas
from tests.scheduler.simulation.run import Simulation, simulate
from tests.scheduler.simulation.sabotage import LOAD_SABOTAGE, PROXY_SABOTAGE, SABOTAGE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--story", action="store_true", help="print every operation and fault")
    parser.add_argument(
        "--load", action="store_true", help="400 actors on two cores, in place of random faults"
    )
    parser.add_argument("--quotas", action="store_true", help="give the atespaces quotas, which change")
    parser.add_argument("--proxies", action="store_true", help="add two proxies, and their faults")
    bugs = SABOTAGE | LOAD_SABOTAGE | PROXY_SABOTAGE
    parser.add_argument("--sabotage", choices=bugs, help="plant a bug on purpose")
    options = parser.parse_args()
    chosen = {Load: options.load, WithQuotas: options.quotas, WithProxies: options.proxies}
    scenario, failed = next((each for each in chosen if chosen[each]), Simulation), 0
    with bugs[options.sabotage]() if options.sabotage else contextlib.nullcontext():
        for seed in range(options.first, options.first + options.seeds):
            simulation = simulate(seed, scenario)
            if options.story:
                print(*simulation.story, sep="\n")
            if simulation.world.violations:
                failed += 1
                print(f"seed {seed}: {simulation.world.violations[0]}", flush=True)
    print(f"{failed} of {options.seeds} seeds broke an invariant")
    return 1 if failed else 0


sys.exit(main())
