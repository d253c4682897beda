from pathlib import Path

import pytest

from fuzz import channel, kernel, stored

TARGETS = channel.TARGETS | kernel.TARGETS | stored.TARGETS
FOUND = sorted((Path(channel.__file__).parent / "found").iterdir())


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_holds_for_its_seeds_and_every_beginning_of_them(name):
    target, seeds = TARGETS[name]
    for seed in seeds:
        for length in range(len(seed) + 1):
            target(seed[:length])


@pytest.mark.parametrize("file", FOUND, ids=lambda file: file.name[:24])
def test_what_the_fuzzer_found_is_handled(file):
    TARGETS[file.name.partition("-")[0]][0](file.read_bytes())
