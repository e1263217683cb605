import gzip
import itertools
import json
import math
import random
import subprocess
import sys

import pytest

from eggjit.diagnostics import EggjitError
from eggjit.extract import exact, serialized
from eggjit.extract.exact import Solver, extract_exact
from eggjit.extract.graph import Graph, reachable, total_cost
from eggjit.extract.greedy import MAX_BITS, greedy
from eggjit.extract.landmarks import avoided_landmark, lm_cut
from eggjit.extract.milp import Milp
from eggjit.extract.search import Search, extract
from eggjit.extract.serialized import extract_file

NEGATIVE = (-4, -1, 0, 1, 2, 3, 5)


class Builder:
    """An e-graph in which the first node of each class is the program as written."""

    def __init__(self):
        self.owner, self.children, self.cost, self.start = [], [], [], {}

    def new(self, cost, *children):
        eclass = len(self.start)
        self.start[eclass] = len(self.owner)
        return self.also(eclass, cost, *children)

    def also(self, eclass, cost, *children):
        self.owner.append(eclass)
        self.children.append(children)
        self.cost.append(cost)
        return eclass

    def graph(self, *roots):
        return Graph(self.owner, self.children, self.cost, roots)

    def extracted_cost(self, *roots):
        """By local search alone, so that the greedy selection cannot stand in for a move."""
        graph = self.graph(*roots)
        return total_cost(graph, Search(graph, self.start, {}).run())


def add_chain(builder, factors, sizes, rng):
    """Every bracketing of a matrix product, with a random one as written. Returns its class and its best cost."""
    classes = {(i, i + 1): factor for i, factor in enumerate(factors)}
    best = dict.fromkeys(classes, 0.0)
    for length in range(2, len(factors) + 1):
        for i in range(len(factors) - length + 1):
            k = i + length
            splits = [(1e-9 * sizes[i] * sizes[j] * sizes[k], (i, j), (j, k)) for j in range(i + 1, k)]
            rng.shuffle(splits)
            first, *others = [(cost, classes[left], classes[right]) for cost, left, right in splits]
            classes[i, k] = builder.new(*first)
            for other in others:
                builder.also(classes[i, k], *other)
            best[i, k] = min(cost + best[left] + best[right] for cost, left, right in splits)
    return classes[0, len(factors)], best[0, len(factors)]


def add_shared(builder, source, users, layers, saving):
    """A class of cost 1 that dies only if all its users switch, which gains `saving`. Returns the users."""
    shared = builder.new(1.0, source)
    tops = []
    for _ in range(users):
        view = shared
        for _ in range(layers):
            view = builder.new(0.0, view)
        tops.append(builder.also(builder.new(0.125, view), 0.125, builder.new((1 - saving) / users, source)))
    return tops


def network(layers, rng):
    """Residual layers, each with a chain, a shared class and a transposed twin. Returns the best cost too."""
    builder = Builder()
    x = builder.new(0.0)
    x_t = builder.new(1e-3, x)
    best = 0.0
    for _ in range(layers):
        sizes = [rng.choice([2, 30, 500]) for _ in range(5)]
        product, product_cost = add_chain(builder, [x, *(builder.new(0.0) for _ in range(3))], sizes, rng)
        h = builder.new(0.25, *add_shared(builder, product, users=2, layers=1, saving=0.5))
        h_t = builder.new(1e-3, h)
        builder.also(h, 1e-3, h_t)
        x = builder.new(0.5, x, h)
        x_t = builder.also(builder.new(1e-3, x), 0.5, x_t, h_t)
        builder.also(x, 1e-3, x_t)
        best += product_cost + 0.75 + 0.25 + 0.5
    return builder, x, best


def random_graph(rng, size, costs=(0, 1, 1, 2, 3, 5, 8)):
    builder = Builder()
    for eclass in range(size):
        builder.new(rng.choice(costs), *rng.choices(range(eclass), k=rng.randint(1, 2) if eclass else 0))
    for _ in range(size + size // 2):
        builder.also(
            rng.randrange(size), rng.choice(costs), *rng.choices(range(size), k=rng.choice([0, 1, 1, 1, 2, 2]))
        )
    return builder.graph(size - 1, rng.randrange(size)), builder.start


def selections(graph):
    for nodes in itertools.product(*graph.members):
        try:
            yield reachable(graph, dict(enumerate(nodes)))
        except ValueError:
            continue


def brute_force(graph):
    return min(total_cost(graph, choices) for choices in selections(graph))


def vertex_cover(edges):
    """Each edge takes one of its ends. On odd cycles the relaxation takes half of each, so HiGHS must branch."""
    builder = Builder()
    vertices = {vertex: builder.new(1.0) for vertex in sorted({vertex for edge in edges for vertex in edge})}
    return builder.graph(*(builder.also(builder.new(0.0, vertices[a]), 0.0, vertices[b]) for a, b in edges))


def test_a_shared_class_is_paid_for_once():
    graph = Graph([0, 1, 2], [(), (0, 0), (0, 1)], [5.0, 1.0, 1.0], [2, 1])
    assert total_cost(graph, {0: 0, 1: 1, 2: 2}) == 7
    assert list(reachable(graph, {2: 2, 1: 1, 0: 0, 9: 9})) == [0, 1, 2]


@pytest.mark.parametrize(
    ("start", "message"), [({0: 0}, "needs class 1"), ({0: 0, 1: 0}, "needs class 1"), ({0: 0, 1: 1}, "cycle")]
)
def test_a_start_that_is_no_selection_is_refused(start, message):
    with pytest.raises(ValueError, match=message):
        extract(Graph([0, 1, 1], [(1,), (0,), ()], [1.0, 1.0, 1.0], [0]), start)


def test_the_start_wins_ties_even_through_rounding():
    builder = Builder()
    root = builder.also(builder.new(0.1, builder.new(0.2)), 0.3)
    assert extract(builder.graph(root), builder.start) == builder.start


def test_ties_stay_as_written_beside_a_saving():
    graph = Graph([0, 0, 1, 1], [(), (), (), ()], [1.0, 1.0, 1.0, 2.0], [0, 1])
    assert extract(graph, {0: 1, 1: 3}) == {0: 1, 1: 2}
    assert greedy(graph, favoured=[1, 3]) == {0: 1, 1: 2}


@pytest.mark.parametrize("seed", range(5))
def test_new_subtrees_give_the_best_order_of_twenty_matrices(seed):
    rng, builder = random.Random(seed), Builder()
    sizes = [rng.choice([1, 3, 10, 40, 200, 1000]) for _ in range(21)]
    root, best = add_chain(builder, [builder.new(0.0) for _ in range(20)], sizes, rng)
    assert builder.extracted_cost(root) == pytest.approx(best)


@pytest.mark.parametrize(("users", "layers"), [(2, 0), (3, 1), (8, 3)])
@pytest.mark.parametrize("saving", [0.25, -0.25])
def test_users_leave_a_shared_class_together_if_that_saves(users, layers, saving):
    builder = Builder()
    tops = add_shared(builder, builder.new(0.0), users, layers, saving)
    assert builder.extracted_cost(*tops) == pytest.approx(1 + users * 0.125 - max(saving, 0))


@pytest.mark.parametrize(("users", "best"), [(2, 6), (3, 8), (6, 11)])
def test_users_adopt_a_new_shared_class_if_that_saves(users, best):
    builder = Builder()
    shared = builder.new(3.0, builder.new(2.0))
    assert builder.extracted_cost(*(builder.also(builder.new(3.0), 1.0, shared) for _ in range(users))) == best


def test_users_adopt_two_new_classes_at_once():
    builder = Builder()
    first, second = builder.new(4.0), builder.new(4.0)
    assert builder.extracted_cost(*(builder.also(builder.new(6.0), 1.0, first, second) for _ in range(3))) == 11


@pytest.mark.parametrize("cost", [1.0, 1e6])
def test_a_node_may_have_more_children_than_a_bit_set_holds(cost):
    builder = Builder()
    leaves = [builder.new(1.0) for _ in range(MAX_BITS + 100)]
    new = builder.new(cost)
    overlapping = builder.new(1.0, new, *leaves[:2]), builder.new(1.0, new, *leaves[1:3])
    root = builder.also(builder.new(1.0, *leaves), 1.0, *overlapping)
    assert builder.extracted_cost(root) == min(len(leaves) + 1, cost + 6)


@pytest.mark.parametrize("costs", [(0, 1, 1, 2, 3, 5, 8), NEGATIVE])
def test_search_is_valid_repeatable_and_no_worse_than_its_starts(costs):
    for seed in range(100):
        graph, start = random_graph(random.Random(seed), 40, costs)
        choices = extract(graph, start)
        assert choices == reachable(graph, choices) == extract(graph, start)
        assert total_cost(graph, choices) <= total_cost(graph, start)
        assert total_cost(graph, choices) <= total_cost(graph, greedy(graph, start.values()))
        assert total_cost(graph, extract(graph)) <= total_cost(graph, greedy(graph))


def test_a_network_of_40000_classes_reaches_its_optimum():
    builder, root, best = network(2000, random.Random(0))
    graph = builder.graph(root)
    assert total_cost(graph, extract(graph, builder.start)) == pytest.approx(best)
    assert total_cost(graph, extract(graph)) == pytest.approx(best)


def tower(layers, rng):
    """Every class could drop all that lies below it, and none gains by it."""
    builder = Builder()
    top = builder.new(1.0)
    for _ in range(10 * layers):
        top = builder.also(builder.new(1.0, top), 1e9)
    return builder, top, 10 * layers + 1


@pytest.mark.parametrize("family", [network, tower])
def test_work_is_linear_in_depth(family):
    work = []
    for layers in 50, 500:
        builder, root, best = family(layers, random.Random(0))
        search = Search(builder.graph(root), builder.start, {})
        assert total_cost(search.graph, search.run()) == pytest.approx(best)
        work.append(search.repairer.work)
    assert work[1] < 12 * work[0]


@pytest.mark.parametrize("costs", [(0, 1, 1, 2, 3, 5, 8), NEGATIVE, (1e-12, 3e-12, 7e-12), (1, 2, 3, 1e300)])
def test_exact_agrees_with_brute_force(costs, monkeypatch):
    for seed in range(60):
        graph, start = random_graph(random.Random(seed), 7, costs)
        # The default extractor is optimal on most small graphs, which would leave nothing to find.
        if max(costs) < 1e300:
            monkeypatch.setattr(exact, "extract", lambda graph, start=start: reachable(graph, start))
        choices, cost, gap = extract_exact(graph, math.inf)
        assert cost == total_cost(graph, choices) == pytest.approx(brute_force(graph), rel=1e-9, abs=0)
        assert gap == 0


@pytest.mark.parametrize("costs", [(0, 1, 1, 2, 3, 5, 8), NEGATIVE])
def test_reductions_and_cuts_keep_the_optimum_of_branching_alone(costs):
    for seed in range(15):
        graph, start = random_graph(random.Random(seed), 25, costs)
        sets = Graph(graph.owner, [tuple(set(children)) for children in graph.children], graph.cost, graph.roots)
        solver = Solver(sets, start, math.inf)
        solver._branch(Milp(sets, solver.magnitude, math.inf))
        assert extract_exact(graph, math.inf)[1:] == (solver.cost, 0)


def test_every_selection_has_a_node_of_every_landmark():
    for seed in range(30):
        rng = random.Random(seed)
        graph, _ = random_graph(rng, 6)
        cuts = list(lm_cut(graph, rng))
        landmarks = [nodes for _, nodes in cuts] + [avoided_landmark(graph, [rng.random() for _ in graph.owner], rng)]
        assert sum(share for share, _ in cuts) <= brute_force(graph)
        assert all(set(nodes) & set(choices.values()) for choices in selections(graph) for nodes in landmarks)


def test_exact_branches_and_adds_up_independent_parts():
    cliques = [edge for first in (0, 10) for edge in itertools.combinations(range(first, first + 6), 2)]
    assert extract_exact(vertex_cover(cliques), math.inf)[1:] == (10, 0)


def test_slow_landmarks_give_way_to_the_integer_program():
    builder, root, best = network(1200, random.Random(0))
    graph = builder.graph(root)
    sets = Graph(graph.owner, [tuple(set(children)) for children in graph.children], graph.cost, graph.roots)
    solver = Solver(sets, extract(graph), math.inf)
    assert 0 < len(solver._lm_cut()) < 10
    assert 0 < solver.bound < best


def test_exact_with_no_time_gives_the_default_selection_and_an_honest_gap():
    graph = vertex_cover(list(itertools.combinations(range(6), 2)))
    choices, cost, gap = extract_exact(graph, 0)
    assert choices == extract(graph)
    assert 0 < gap <= 1 and cost * (1 - gap) <= 5


@pytest.mark.parametrize("seconds", [-1, math.nan])
def test_exact_refuses_a_bad_time_limit(seconds):
    with pytest.raises(EggjitError, match="X005"):
        extract_exact(Graph([0], [()], [1.0], [0]), seconds)


DOCUMENT = {
    "nodes": {
        "x": {"op": "x", "eclass": "é"},
        "gone": {"eclass": "é", "cost": 0, "subsumed": True},
        "mul": {"eclass": "top", "children": ["x", "x"], "cost": 4},
        "shift": {"eclass": "top", "children": ["gone"], "cost": 1.5},
        "loop": {"eclass": "top", "children": ["mul"], "cost": -9},
    },
    "root_eclasses": ["top"],
}
TEXT = json.dumps(DOCUMENT, indent=1, ensure_ascii=False)
ANSWER = {"cost": 2.5, "choices": {"é": "x", "top": "shift"}}


def one_node(**fields):
    return json.dumps({"nodes": {"n": {"eclass": "c", **fields}}, "root_eclasses": ["c"]}).encode()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "egraph.json"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        gzip.compress(TEXT.encode()),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
    ],
    ids=["plain", "gzip", "bom-crlf", "utf-16"],
)
def test_a_file_is_answered_in_its_own_names(file, data):
    file.write_bytes(data)
    assert extract_file(file, False, 10) == ANSWER
    assert extract_file(file, True, math.inf) == {**ANSWER, "gap": 0}


BAD_FILES = [
    (b"", "X001.*not JSON"),
    (b'{\n"nodes": {,', "json:2:11: error.X001"),
    (b"[" * 100_000, "X001"),
    (b'{"nodes": {"n": {}, "n": {}}}', "'n' is repeated"),
    (TEXT.encode("latin-1"), "F002"),
    (gzip.compress(TEXT.encode())[:-12], "cannot decompress"),
    (b"[]", 'no "nodes"'),
    (one_node(eclass=3), "'n' has no class"),
    (one_node(cost="1"), "has cost '1'"),
    (one_node(cost=math.nan), "has cost nan"),
    (one_node(cost=10**400), "has cost 1000"),
    (one_node(subsumed="no"), "true or false"),
    (one_node(children="n"), "list of node ids"),
    (one_node(children=["c"]), "'c', which names no node"),
    (one_node(children=[[]]), "names no node"),
    (one_node(eclass="d"), "'c', which names no class"),
    (b'{"nodes": {"n": {"eclass": "c"}}}', "X003.*no roots"),
    (one_node(children=["n"]), "X004.*root 'c'"),
    (one_node(subsumed=True), "X004.*root 'c'"),
]


@pytest.mark.parametrize(("data", "message"), BAD_FILES, ids=[message for _, message in BAD_FILES])
def test_a_bad_file_gets_a_diagnostic_that_names_it(file, data, message):
    file.write_bytes(data)
    with pytest.raises(EggjitError, match=message) as caught:
        extract_file(file, False, 10)
    assert str(file) in str(caught.value)


def test_a_missing_file_gets_a_diagnostic(file):
    with pytest.raises(EggjitError, match="cannot read"):
        extract_file(file, False, 10)


def test_the_size_limit_counts_decompressed_bytes(file, monkeypatch):
    monkeypatch.setattr(serialized, "MAX_BYTES", 1 << 20)
    file.write_bytes(gzip.compress(one_node() + b" " * (1 << 20)))
    with pytest.raises(EggjitError, match="over 1 MiB"):
        extract_file(file, False, 10)


def test_the_default_extractor_does_not_import_highs(file):
    file.write_bytes(one_node())
    code = "import sys, eggjit.extract.serialized as s; s.extract_file(sys.argv[1]); sys.exit('highspy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, file]).returncode == 0
