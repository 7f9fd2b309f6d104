"""The minimum cut agrees with trying every cut."""

import itertools
import random

import pytest

from rewriter.pass_api.cut import SINK, SOURCE, Network


@pytest.mark.parametrize("links", [0, 1, 6])
def test_the_sides_are_what_all_minimum_cuts_share(links):
    chance, vertices = random.Random(links), range(5)
    for _ in range(40):
        arcs = [(SOURCE, vertex) for vertex in chance.choices(vertices, k=5)]
        arcs += [(vertex, SINK) for vertex in chance.choices(vertices, k=5)]
        arcs += [tuple(chance.sample(vertices, 2)) for _ in range(links)]
        network = Network()
        for arc in arcs:
            network.link(*arc, 1)
        cuts = [{SOURCE, *side} for size in range(6) for side in itertools.combinations(vertices, size)]
        costs = [sum(start in side and end not in side for start, end in arcs) for side in cuts]
        best = [side for side, cost in zip(cuts, costs, strict=True) if cost == min(costs)]
        assert network.sides() == (set.intersection(*best) - {SOURCE}, set(vertices).difference(*best))
