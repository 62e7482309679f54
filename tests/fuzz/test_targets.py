"""A seeded slice of each fuzz target. `python -m tests.fuzz` is the long, coverage-guided run."""

from random import Random

import pytest

from tests.fuzz.mutation import mutated
from tests.fuzz.targets import TARGETS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_and_their_mutations_keep_the_property(name):
    check, seeds = TARGETS[name]
    random = Random(name)
    mutants = [mutated(random.choice(seeds), random.choice(seeds), random) for _ in range(200)]
    # An input that is refused at once shows little, so enough of them must get further.
    assert sum(map(check, seeds)) >= len(seeds) / 3
    assert sum(map(check, mutants)) >= 10
