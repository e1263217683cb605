"""Operators against dense matrices that NumPy builds from Kronecker products."""

import itertools
import json
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eggjit
from eggjit import EggjitError
from eggjit.check.rules import check_rules
from eggjit.ir import evaluate
from eggjit.operators import Space, compile, emit, flip, parameter, permute, shift, swap, term, wrap, write
from eggjit.operators.compiled import RULES

SPINS, BOSONS = Space(4, (-1, 1)), Space(3, range(3))
RING, CROSS = [(0, 1), (1, 2), (2, 3), (3, 0)], [(0, 2), (1, 3)]
X, Y, Z = np.array([[0, 1], [1, 0]]), np.array([[0, 1j], [-1j, 0]]), np.diag([-1, 1])
LOWER, NUMBER = np.diag(np.sqrt([1, 2]), 1), np.diag([0, 1, 2])


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def all_states(space):
    return np.array(list(itertools.product(space.states, repeat=space.size)), np.int8)


def dense(compiled):
    """Also holds each slot to the convention: a legal state, and with no parameters the input if it is unused."""
    states = all_states(compiled.static.space)
    number = {tuple(state): k for k, state in enumerate(states.tolist())}
    connected, elements = map(np.asarray, compiled.get_conn_padded(states))
    assert connected.shape == (len(states), compiled.max_conn_size, states.shape[1]) and connected.dtype == np.int8
    assert elements.dtype == compiled.dtype
    assert compiled.parameters or (connected == states[:, None]).all(-1)[elements == 0].all()
    matrix = np.zeros((len(states),) * 2, elements.dtype)
    columns = [[number[tuple(state)] for state in row] for row in connected.tolist()]
    np.add.at(matrix, (np.arange(len(states))[:, None], columns), elements)
    return matrix


def at(space, *placed):
    """The product of these one-site matrices, each at its site."""
    eye = np.eye(len(space.states))
    whole = lambda site, matrix: reduce(np.kron, [matrix if k == site else eye for k in range(space.size)])
    return reduce(np.matmul, [whole(*each) for each in placed])


def bonds(space, edges, a, b):
    return sum(at(space, (i, a), (j, b)) for i, j in edges)


def zz(edges, space=SPINS, **more):
    return term(space, edges, emit(element=lambda a, b: a * b), **more)


def field(space=SPINS):
    return term(space, space.sites, emit(flip()), name="field")


def heisenberg(edges, space=SPINS, **more):
    return zz(edges, space, **more) + term(space, edges, emit(swap(), 2), where=lambda a, b: a != b, **more)


def dense_heisenberg(edges):
    return sum(bonds(SPINS, edges, p, p) for p in (X, Y, Z))


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-12)


DENSE_FIELD = sum(at(SPINS, (i, X)) for i in range(4))


def test_ising():
    compiled = compile(zz(RING) - 0.7 * field())
    close(dense(compiled), bonds(SPINS, RING, Z, Z) - 0.7 * DENSE_FIELD)
    assert compiled.max_conn_size == 5


@pytest.mark.parametrize("fuse", [True, False])
def test_j1_j2(fuse):
    compiled = compile(heisenberg(RING + CROSS, weights=[1] * 4 + [0.4] * 2), fuse=fuse)
    close(dense(compiled), dense_heisenberg(RING) + 0.4 * dense_heisenberg(CROSS))
    assert compiled.max_conn_size == 7


def test_bose_hubbard():
    edges = [(0, 1), (1, 2), (2, 0)]
    hop = term(BOSONS, edges + [e[::-1] for e in edges], emit(shift(-1, 1), lambda a, b: jnp.sqrt(a * (b + 1))))
    compiled = compile(2 * term(BOSONS, BOSONS.sites, emit(element=lambda n: n * (n - 1))) - hop)
    hopping = bonds(BOSONS, edges, LOWER.T, LOWER)
    close(dense(compiled), sum(2 * at(BOSONS, (i, NUMBER @ NUMBER - NUMBER)) for i in range(3)) - hopping - hopping.T)


def test_products_of_pauli_matrices_merge_into_one_slot_for_each_edge():
    paulis = [emit(flip()), emit(flip(), lambda s: -1j * s), emit(element=lambda s: s)]
    compiled = compile(sum(term(SPINS, [i], p) @ term(SPINS, [j], p) for i, j in RING for p in paulis))
    close(dense(compiled), dense_heisenberg(RING))
    assert compiled.max_conn_size == 5 and compiled.dtype == np.complex128
    assert "merge_like_terms" in compiled.report.engine.rules_fired
    close(dense(compile(term(SPINS, [2], paulis[1]))), at(SPINS, (2, Y)))


def test_raising_and_lowering_a_spin_share_a_slot():
    compiled = compile(zz(RING) + term(SPINS, RING, emit(shift(1, -1), 2), emit(shift(-1, 1), 2)))
    close(dense(compiled), dense_heisenberg(RING))
    assert compiled.max_conn_size == 5 and compiled.report.terms[0].fanout == 9


def test_a_square_has_one_diagonal_slot_and_one_for_each_pair():
    compiled = compile(field() @ field() + zz(RING) - 3)
    close(dense(compiled), DENSE_FIELD @ DENSE_FIELD + bonds(SPINS, RING, Z, Z) - 3 * np.eye(16))
    assert compiled.max_conn_size == 1 + 6


def test_a_commutator_keeps_the_order_of_its_factors():
    down, up = (term(BOSONS, [1], e) for e in (emit(shift(1), lambda n: jnp.sqrt(n + 1)), emit(shift(-1), jnp.sqrt)))
    compiled = compile(down @ up - up @ down)
    close(dense(compiled), at(BOSONS, (1, LOWER @ LOWER.T - LOWER.T @ LOWER)))
    assert compiled.max_conn_size == 1


WIDE = Space(6, (0, 1))
UPDATES = {
    "write": (BOSONS, write(2, None), lambda a, b: (2, b)),
    "shift": (BOSONS, shift(2, -1), lambda a, b: (a + 2, b - 1)),
    "shift past every state": (BOSONS, shift(3, 0), lambda a, b: (a + 3, b)),
    "wrap": (Space(3, (-2, 0, 2)), wrap(1, -1), lambda a, b: ((a + 4) % 6 - 2, b % 6 - 2)),
    "flip": (Space(3, (1, 3, 5)), flip(), lambda a, b: (6 - a, 6 - b)),
    "permute": (BOSONS, permute(1, 2, 0), lambda a, b, c: (b, c, a)),
    "wide": (WIDE, permute(1, 2, 3, 4, 0), lambda a, b, c, d, e: (b, c, d, e, a)),
    "function": (Space(3, (-2, 0, 2)), *[lambda a, b: (a + b // 2, a)] * 2),
}


@pytest.mark.parametrize("name", UPDATES)
def test_updates(name):
    space, update, meaning = UPDATES[name]
    rows = list(itertools.permutations(range(space.size), meaning.__code__.co_argcount))[::-1][:4]
    states = list(map(tuple, all_states(space).tolist()))
    expected = np.eye(len(states))
    for (k, state), (weight, row) in itertools.product(enumerate(states), enumerate(rows, 1)):
        new = dict(zip(row, meaning(*(state[site] for site in row))))
        if (target := tuple(new.get(site, old) for site, old in enumerate(state))) in states:
            expected[k, states.index(target)] += weight * (3 + state[row[0]])
    operator = term(space, rows, emit(update, lambda a, *_: 3 + a), weights=range(1, 5))
    close(dense(compile(operator + 1)), expected)


def random_operator(rng, depth):
    """An operator on three bosons, and its matrix."""
    if depth:
        (a, left), (b, right), c = random_operator(rng, depth - 1), random_operator(rng, 0), rng.choice([2, -1, 0.5j])
        forms = [lambda: (a + c * b, left + c * right), lambda: (a @ b, left @ right), lambda: (b @ a, right @ left)]
        return forms[rng.integers(3)]()
    updates = [
        (None, np.eye(3)),
        (shift(1), np.eye(3, k=1)),
        (shift(-1), np.eye(3, k=-1)),
        (wrap(1), np.roll(np.eye(3), 1, 1)),
        (flip(), np.eye(3)[::-1]),
        (write(1), np.eye(3)[[1, 1, 1]]),
    ]
    (update, matrix), barred, offset = updates[rng.integers(6)], int(rng.integers(5)), int(rng.integers(2))
    sites, weights = rng.integers(3, size=3), rng.integers(-1, 3, size=3)
    local = np.diag([(n + offset) * (n != barred) for n in range(3)]) @ matrix
    operator = term(BOSONS, sites, emit(update, lambda n: n + offset), where=lambda n: n != barred, weights=weights)
    return operator, sum(w * at(BOSONS, (i, local)) for i, w in zip(sites, weights))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(k, marks=pytest.mark.slow) for k in range(6, 60))])
def test_random_sums_and_products(seed):
    operator, matrix = random_operator(np.random.default_rng(seed), 2)
    compiled = compile(operator)
    close(dense(compiled), matrix)
    assert compiled.max_conn_size <= sum(each.fanout for each in compiled.report.terms)


def test_the_program_is_the_matrix_element():
    program, states = compile(heisenberg(RING)).program, all_states(SPINS).astype(np.int32)
    close([[evaluate(program, [x, y - x])[0] for y in states] for x in states], dense_heisenberg(RING))
    close(jax.vmap(program, (None, 0))(states[5], states - states[5]), dense_heisenberg(RING)[5])
    assert eggjit.parse(str(program)) == program


DEAD = {
    "cancelled": lambda: heisenberg(RING, weights=[1, -2, 3, 4]) - heisenberg(RING, weights=[1, -2, 3, 4]),
    "zero weight": lambda: 0 * term(SPINS, RING, emit(flip())),
    "zero element": lambda: term(SPINS, RING, emit(flip(), lambda a, b: 0)),
    "guard": lambda: term(SPINS, RING, emit(flip()), where=lambda a, b: (a > 1) & (b == 1)),
    "no such state": lambda: term(SPINS, RING, emit(flip()), where=lambda a, b: a == 3),
}


@pytest.mark.parametrize("name", DEAD)
def test_dead_terms_take_no_slot(name):
    compiled = compile(field() + DEAD[name]())
    close(dense(compiled), DENSE_FIELD)
    assert compiled.max_conn_size == 4


def test_rows_of_zero_weight_take_no_slot_and_nothing_at_all_takes_one():
    assert compile(term(SPINS, RING, emit(flip()), weights=[1, 0, 2, 0])).max_conn_size == 2
    assert compile(field() - field()).max_conn_size == 1 and not dense(compile(field() - field())).any()


def test_only_the_rule_file_merges_and_drops(tmp_path):
    (path := tmp_path / "off.rules").write_text("disable merge_multiples, merge_like_terms, sum_diagonal, zero_scale")
    operator = field() + 2 * field() + zz(RING) + 0 * term(SPINS, CROSS, emit(flip()))
    merged, raw = compile(operator), compile(operator, rules=path)
    assert (merged.max_conn_size, raw.max_conn_size) == (5, 14)
    close(dense(raw), dense(merged))


def test_a_rule_that_leaves_the_dialect_is_refused(tmp_path):
    (path := tmp_path / "out.rules").write_text("rule out (fast, replace): total(x, y) => x + y")
    with pytest.raises(EggjitError, match="D008"):
        compile(zz(RING) + field(), rules=path)


def test_a_long_sum_of_like_terms_merges():
    compiled = compile(sum(term(SPINS, [0], emit(flip(), lambda s, k=k: s + k)) for k in range(40)))
    assert compiled.get_conn_padded(np.ones(4))[1].tolist() == [820]


@pytest.mark.parametrize("update", [lambda a, b: (-a, b), lambda a, b: (a * b, b)], ids=["reads", "depends"])
def test_rows_that_write_one_site_and_read_others(update):
    rows, states = [(0, 1), (0, 2), (0, 3), (1, 2)], all_states(SPINS).tolist()
    expected = np.zeros((16, 16))
    for (k, x), (i, j) in itertools.product(enumerate(states), rows):
        expected[k, states.index([*x[:i], update(x[i], x[j])[0], *x[i + 1 :]])] += x[j] + 2
    close(dense(compile(term(SPINS, rows, emit(update, lambda a, b: b + 2)))), expected)


def test_the_square_of_a_hamiltonian():
    hamiltonian, matrix = heisenberg(RING) + field(), dense_heisenberg(RING) + DENSE_FIELD
    close(dense(compile(hamiltonian @ hamiltonian)), matrix @ matrix)


def test_the_rules_pass_the_checker_and_wrong_ones_do_not(tmp_path):
    assert [v.name for v in check_rules(RULES, examples=60, proofs=False) if not v.passed] == []
    (path := tmp_path / "wrong.rules").write_text(
        "dialect operators\n"
        "rule any_target (fast): total(connect(a, e, m, d), connect(b, e, _, d)) => connect(a + b, e, m, d)\n"
        "rule any_write (exact): displace(moved, 1, _) => moved\n"
    )
    assert [v.status for v in check_rules(path, proofs=False)] == ["failed", "failed"]


def test_the_order_of_terms_and_rows_leaves_no_trace():
    first = compile(heisenberg(RING) + field() + zz(CROSS, name="cross"))
    second = compile(zz(CROSS[::-1], name="cross") + field() + heisenberg(RING[:1:-1]) + heisenberg(RING[:2]))
    assert first.program == second.program and first.report.terms == second.report.terms
    assert second.report.engine.cached


def test_operators_that_differ_only_in_their_edges_share_no_cache_entry():
    run, x = jax.jit(lambda operator, x: operator.get_conn_padded(x)), np.int8([1, 1, -1, 1])
    first, second = (compile(1.25 * heisenberg([edge], name="same")) for edge in [(0, 1), (0, 2)])
    assert not second.report.engine.cached and jax.tree.structure(first) != jax.tree.structure(second)
    assert (run(first, x)[1].tolist(), run(second, x)[1].tolist()) == ([1.25, 0], [-1.25, 2.5])


def test_fusion_groups_share_a_loop():
    operator, x = heisenberg(RING[:3]) + field(), all_states(SPINS)
    fused, apart = compile(operator), compile(operator, fuse=False)
    assert fused.report.fusion_groups == [((1, 4, 3), (0, 1, 2))] and len(apart.report.fusion_groups) == 3
    joins_states = lambda c: any(
        "stablehlo.concatenate" in line and line.endswith("tensor<16x8x4xi8>")
        for line in jax.jit(c.get_conn_padded).lower(x).as_text().splitlines()
    )
    assert joins_states(apart) and not joins_states(fused)
    jax.tree.map(np.testing.assert_array_equal, fused.get_conn_padded(x), apart.get_conn_padded(x))


def test_the_report_is_plain_data():
    report = compile(zz(RING, name="bonds") + field() + field()).report
    found = json.loads(json.dumps(report.to_dict()))
    assert found["terms"] == [{"name": "bonds", "rows": 4, "fanout": 1}, {"name": "field", "rows": 8, "fanout": 8}]
    assert found["fanout"] == 5 and found["engine"]["rules_fired"]["merge_multiples"] == 1
    assert "validate" in [step["name"] for step in found["engine"]["passes"]] and "fanout 5" in str(report)


def test_parameters_change_without_a_new_trace():
    bond = term(SPINS, RING, emit(element=lambda a, b, *, J=1.0: J * a * b))
    compiled, traces = compile(bond - parameter(SPINS, "h", 0.5j) * field()), []
    run = jax.jit(lambda operator: traces.append(0) or operator.get_conn_padded(jnp.ones(4, int)))
    for given in ({}, {"J": 2, "h": 1}, {"h": 0}):
        changed, values = compiled.with_parameters(**given), {"J": 1, "h": 0.5j} | given
        close(dense(changed), values["J"] * bonds(SPINS, RING, Z, Z) - values["h"] * DENSE_FIELD)
        run(changed)
    assert len(traces) == 1


def test_a_parameter_has_its_derivative_at_zero():
    compiled = compile(parameter(SPINS, "h", 0.0) * field())

    def local_energy(operator):
        connected, elements = operator.get_conn_padded(jnp.ones(4))
        return elements @ connected.sum(-1)

    assert jax.grad(local_energy)(compiled).parameters == {"h": 8}


@pytest.mark.parametrize(("batch", "dtype"), [((), "float32"), ((0,), "int8"), ((2, 3), "uint8"), ((2,), "int64")])
def test_any_batch_and_type_of_states(batch, dtype):
    compiled = compile(term(BOSONS, [1], emit(shift(-1), 3)), dtype="float32")
    connected, elements = compiled.get_conn_padded(np.full((*batch, 3), 2, dtype))
    np.testing.assert_array_equal(connected, np.full((*batch, 1, 3), [2, 1, 2], dtype), strict=True)
    np.testing.assert_array_equal(elements, np.full((*batch, 1), 3, "float32"), strict=True)


def test_without_64_bit_types():
    with jax.enable_x64(False):
        compiled = compile(heisenberg(RING) + parameter(SPINS, "h", 2.0) * field())
        assert compiled.dtype == np.float32
        close(dense(compiled), dense_heisenberg(RING) + 2 * DENSE_FIELD)


def test_a_closure_keeps_the_value_that_it_had():
    operator = sum(term(SPINS, [i], emit(element=lambda s: i * s)) for i in range(4))  # noqa: B023
    close(dense(compile(operator)), sum(i * at(SPINS, (i, Z)) for i in range(4)))


LARGE = Space(2000, (0, 1))
MISTAKES = [
    ("D001", lambda: Space(0, (0, 1))),
    ("D001", lambda: Space(2, (0, 1, 3))),
    ("D001", lambda: Space(2, (-0.5, 0.5))),
    ("D001", lambda: Space(2, "ab")),
    ("D001", lambda: term(4, [0], emit())),
    ("D002", lambda: term(SPINS, [], emit())),
    ("D002", lambda: term(SPINS, [(0, 1), (2,)], emit())),
    ("D002", lambda: term(SPINS, [4], emit())),
    ("D002", lambda: term(SPINS, [-1], emit())),
    ("D002", lambda: term(SPINS, [0.5], emit())),
    ("D002", lambda: term(SPINS, [(1, 1)], emit(swap()))),
    ("D002", lambda: field(LARGE) @ field(LARGE)),
    ("D002", lambda: LARGE.pairs),
    ("D003", lambda: emit(2.0)),
    ("D003", lambda: shift(0.5)),
    ("D003", lambda: permute(0, 0)),
    ("D003", lambda: term(SPINS, [0], emit(swap()))),
    ("D003", lambda: term(SPINS, [0], emit(write(0)))),
    ("D003", lambda: term(SPINS, [0], emit(lambda s: s / 2))),
    ("D004", lambda: term(SPINS, [0])),
    ("D004", lambda: term(SPINS, [0], emit(element=lambda a, b: a))),
    ("D004", lambda: term(SPINS, [0], emit(element=lambda s: 1 if s > 0 else 2))),
    ("D004", lambda: term(SPINS, [0], emit(element=lambda s: jnp.ones(2)))),
    ("D004", lambda: term(SPINS, [0], emit(), where=lambda s: s)),
    ("D004", lambda: term(SPINS, [0], emit(), weights=[1, 2])),
    ("D004", lambda: field() * np.nan),
    ("D005", lambda: field() + field(BOSONS)),
    ("D005", lambda: compile("H")),
    ("D006", lambda: parameter(SPINS, "h", 1.0) + parameter(SPINS, "h", 2.0)),
    ("D006", lambda: parameter(SPINS, "lambda", 1.0)),
    ("D006", lambda: term(SPINS, [0], emit(element=lambda s, *, h: h))),
    ("D006", lambda: compile(field()).with_parameters(h=1)),
    ("D006", lambda: compile(parameter(SPINS, "h", 1.0)).with_parameters(h=1j)),
    ("D007", lambda: compile(1j * field(), dtype="float64")),
    ("D007", lambda: compile(field(), dtype="nonsense")),
    ("D007", lambda: compile(field()).get_conn_padded(np.ones(5))),
    ("D007", lambda: compile(field()).get_conn_padded(np.ones(4, np.uint8))),
]


@pytest.mark.parametrize(("code", "mistake"), MISTAKES)
def test_mistakes_are_refused(code, mistake):
    with pytest.raises(EggjitError, match=code):
        mistake()
