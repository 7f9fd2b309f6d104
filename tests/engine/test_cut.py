"""The minimum cut agrees with trying every cut."""

import itertools
import random
import sys

import pytest

from rewriter.pass_api.cut import SINK, SOURCE, UNLIMITED, Network


@pytest.mark.parametrize("links", [0, 1, 3, 6, 12])
@pytest.mark.parametrize("capacities", [[1], [0, 1, 2, 5, UNLIMITED]])
def test_the_sides_are_what_all_minimum_cuts_share(links, capacities):
    chance, vertices = random.Random(links), range(5)
    for _ in range(40):
        arcs = [(SOURCE, vertex) for vertex in chance.choices(vertices, k=5)]
        arcs += [(vertex, SINK) for vertex in chance.choices(vertices, k=5)]
        arcs += [tuple(chance.sample(vertices, 2)) for _ in range(links)]
        arcs = [(*arc, chance.choice(capacities)) for arc in arcs]
        network = Network()
        for arc in arcs:
            network.link(*arc)
        cuts = [{SOURCE, *side} for size in range(6) for side in itertools.combinations(vertices, size)]
        costs = [sum(limit for start, end, limit in arcs if start in side and end not in side) for side in cuts]
        best = [side for side, cost in zip(cuts, costs, strict=True) if cost == min(costs)]
        assert network.sides() == (set.intersection(*best) - {SOURCE}, set(vertices).difference(*best))


@pytest.mark.parametrize(("pull", "sides"), [(3, ({"a"}, {"b", "c"})), (1, (set(), {"b", "c"}))])
def test_an_evident_cut_needs_no_flow(monkeypatch, pull, sides):
    monkeypatch.setitem(sys.modules, "networkx", None)
    network = Network()
    for arc in [(SOURCE, "a", pull), ("a", "b", 1), ("b", "c", 2), ("c", SINK, 5)]:
        network.link(*arc)
    assert network.sides() == sides


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("cost", [2, 4])
def test_a_charge_on_several_vertices_is_paid_once(count, cost):
    """Together they gain 3 by going to the side that is charged, and each alone gains a share of that."""
    vertices, share = set(range(count)), 6 // count
    for side in (0, 1):
        network = Network()
        (network.charge_if_any, network.charge_unless_all)[side](vertices, 2 * cost)
        for vertex in vertices:
            network.link(*((SOURCE, vertex), (vertex, SINK))[side], share)
        assert vertices <= network.sides()[side if cost < 3 else 1 - side]
