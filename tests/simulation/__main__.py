"""Runs seeds until enough faults have been met, and counts them by kind and outcome."""

import argparse
import itertools
import sys
from collections import Counter

from simulation import world
from simulation.data import Data
from simulation.faults import KINDS


def main():
    parser = argparse.ArgumentParser("simulation", description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000, help="how many calls must meet")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print all that one seed does")
    arguments = parser.parse_args()
    with Data() as data:
        if arguments.replay is not None:
            return _replay(world.run(arguments.replay, data))
        counts, batches = Counter(), 0
        for seed in itertools.count(arguments.seed):
            if (result := world.run(seed, data)).failure:
                return result.report()
            counts, batches = counts + result.counts(), batches + result.batches
            if counts.total() >= arguments.faults:
                break
    print(f"Seeds {arguments.seed} to {seed}: {counts.total():,} faults, {batches:,} batches.\n")
    outcomes = sorted({outcome for _, outcome in counts}, key=lambda each: each != "unharmed")
    rows = [[kind, *(counts[kind, outcome] for outcome in outcomes)] for kind in KINDS]
    totals = ["all", *map(sum, list(zip(*rows, strict=True))[1:])]
    for row in [["fault", *outcomes], ["---"] * len(totals), *rows, totals]:
        print("|", " | ".join(map(str, row)), "|")
    return None


def _replay(result):
    scenario = result.scenario
    print({key: value for key, value in vars(scenario).items() if not isinstance(value, list)})
    for server in scenario.servers:
        print(server.phases[0].address, "holds", sorted(server.shards))
        for each in server.troubles(0, scenario.calm_from):
            state = f"{each.state}, {each.copy}, {each.strength:.2f}"
            print(f"    {each.start:.3f} to {each.end:.3f}: {each.fault.kind} ({state})")
    print(*result.trace, sep="\n")
    return result.failure and result.report()


if __name__ == "__main__":
    sys.exit(main())
