"""The placement solver against brute force, the verifier, buffers and tiles."""

import itertools
import math
import sys
from dataclasses import replace
from functools import cache
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import eggjit
import eggjit.lower
from eggjit import EggjitError, pin
from eggjit.check.random_programs import random_program as any_program
from eggjit.check.signatures import Dice
from eggjit.ir import Builder, Type, evaluate
from eggjit.ir.program import without_moves
from eggjit.memory import solver
from eggjit.memory.forms import Form, memory_of
from eggjit.memory.kernels import planned
from eggjit.memory.placing import place, sites_of, verify
from eggjit.memory.routes import Routes
from eggjit.memory.solver import Site, solve
from eggjit.memory.steps import Steps
from eggjit.rules import load_rules
from eggjit.targets import load_target

ASCEND = load_target("ascend910b")
MEMORY = memory_of(load_rules(ASCEND.rules), ASCEND)
TILE = Type((8, 8), "f32")


def traced(function, *shapes):
    return eggjit.trace(function)(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))


def kernels_of(function, *shapes):
    return planned(traced(function, *shapes), MEMORY, "npu:none")[1]


def least_by_brute_force(sites, costs):
    """Every choice of forms, and for each value every set of moves."""

    @cache
    def tree(start, ends):
        best = math.inf
        for moves in itertools.chain(*(itertools.combinations(costs, n) for n in range(len(costs) + 1))):
            reached = {start}
            for _ in moves:
                reached |= {end for source, end in moves if source in reached}
            best = min(best, sum(map(costs.get, moves))) if ends <= reached else best
        return best

    def total(picks):
        forms, wanted = [site.forms[picks[site.choice]] for site in sites], [set() for _ in sites]
        for site, form in zip(sites, forms):
            for arg, space in zip(site.args, form.takes):
                wanted[arg].add(space)
        return sum(site.weight * tree(form.gives, frozenset(ends)) for site, form, ends in zip(sites, forms, wanted))

    sizes = {site.choice: len(site.forms) for site in sites}
    return min(total(dict(zip(sizes, picks))) for picks in itertools.product(*map(range, sizes.values())))


def random_program(rng, count, inputs=2, control=0, outputs=None, pins=0.08):
    """Over 8 by 8 tiles. `control` is how many loops and branches it may have."""
    b = Builder([TILE] * inputs)
    values = list(b.inputs)
    for _ in range(count):
        x, y = rng.choice(values[-4:]), rng.choice(values)
        kind = rng.choice(["product"] * 2 + ["total", "map", "view", "slice", "fill"] + ["loop", "branch"] * control)
        product = lambda: b.add("einsum", [x, y], "ab,bc->ac")  # noqa: B023
        if kind in ("loop", "branch"):
            control -= 1
            bodies = [random_program(rng, rng.randint(1, 2), outputs=1, pins=pins) for _ in range(2)]
            index = b.full(rng.randint(0, 1), Type((), "i32"))
            loop, branch = ("scan", [x, y], bodies[0], 1, 1, 3, False, 1), ("cond", [index, x, y], tuple(bodies))
            value = b.items(b.add(*(loop if kind == "loop" else branch)))[0]
        elif kind == "slice":
            value = b.add("view", [b.add("slice", [x], ((0, 1, 1), (0, 8, 1)))], (None, 1), TILE.shape)
        elif kind == "total":
            value = b.add("add", [rng.choice(values), product()])
        elif kind == "fill":
            value = b.full(rng.random(), TILE)
        else:
            value = product() if kind == "product" else b.add("sub", [x, y]) if kind == "map" else transposed(b, x)
        values.append(b.add("pin", [value], rng.choice(MEMORY.spaces[:4])) if rng.random() < pins else value)
    return b.finish([values[-1], *rng.choices(values, k=(outputs or rng.randint(1, 2)) - 1)])


def transposed(builder, x):
    return builder.add("view", [x], (1, 0), TILE.shape)


def shuffled(program, rng):
    """The same statements in another order."""
    builder, count = Builder(program.input_types), len(program.input_types)
    values, left = dict(enumerate(builder.inputs)), set(range(count, len(program.nodes)))
    while left:
        k = rng.choice(sorted(k for k in left if left.isdisjoint(program.nodes[k].args)))
        values[k] = builder.append(program.nodes[k]._replace(args=tuple(values[a] for a in program.nodes[k].args)))
        left.remove(k)
    return builder.finish([values[k] for k in program.outputs])


def assert_same_values(program, other):
    args = list(np.random.default_rng(0).uniform(-0.3, 0.3, (len(program.input_types), 8, 8)).astype("float32"))
    np.testing.assert_array_equal(evaluate(other, args), evaluate(program, args))


def assert_buffers_are_sound(kernel):
    for one in kernel.tiling.buffers:
        space = ASCEND.space(one.space)
        assert one.offset % space.align == 0 and one.offset + one.bytes <= space.bytes
    for a, b in itertools.combinations(kernel.tiling.buffers, 2):
        if a.space == b.space and a.offset < b.offset + b.bytes and b.offset < a.offset + a.bytes:
            assert a.last <= b.first or b.last <= a.first


@pytest.mark.parametrize("control", [0, 1])
def test_placement_costs_what_brute_force_does(control):
    rng, compared, refused = Random(control), 0, 0
    while compared < (150, 40)[control]:
        program = random_program(rng, rng.randint(1, (6, 2)[control]), control=control)
        sites = sites_of(Steps(program, MEMORY))
        if math.prod({site.choice: len(site.forms) for site in sites}.values()) > 2000:
            continue
        if (least := least_by_brute_force(sites, MEMORY.costs)) == math.inf:
            refused += 1
            with pytest.raises(EggjitError, match="Y003"):
                place(program, MEMORY)
            continue
        placed, compared = place(program, MEMORY), compared + 1
        steps, _, moves = verify(placed.program, MEMORY)
        paid = sum(MEMORY.costs[move] * steps[k].node.type.bytes * steps[k].times for k, move in moves.items())
        assert placed.is_least and placed.cost == least and paid <= least, str(program)
    assert refused


def random_problem(rng):
    """Any moves and any forms. The first value has many users."""
    spaces = "abcd"
    costs = {move: rng.randint(1, 5) for move in rng.sample(list(itertools.permutations(spaces, 2)), 7)}
    sites = []
    for k in range(7):
        args = (0, rng.randrange(k)) if k else ()
        forms = [Form(tuple(rng.choices(spaces, k=len(args))), rng.choice(spaces)) for _ in range(rng.randint(2, 3))]
        sites.append(Site(args, tuple(forms), rng.randint(1, 9), k))
    return sites, costs


def cost_of(sites, solution):
    return sum(site.weight * tree.cost for site, tree in zip(sites, solution.trees))


@pytest.mark.parametrize("seed", range(30))
def test_the_solver_is_exact_on_any_machine(seed):
    sites, costs = random_problem(Random(seed))
    assert cost_of(sites, solve(sites, Routes(costs))) == least_by_brute_force(sites, costs)


def test_choices_too_tangled_to_solve_are_still_legal_and_say_so(monkeypatch):
    monkeypatch.setattr(solver, "MAX_TABLE", 8)
    program = random_program(Random(3), 80, control=6, outputs=8, pins=0)
    placed = place(program, MEMORY)
    assert not placed.is_least
    verify(placed.program, MEMORY)


@pytest.mark.parametrize("seed", range(40))
def test_placing_keeps_values_is_idempotent_and_ignores_order(seed):
    rng = Random(seed)
    program = random_program(rng, 14, control=2, outputs=3, pins=0)
    placed = place(program, MEMORY)
    verify(placed.program, MEMORY)
    assert_same_values(program, placed.program)
    assert without_moves(placed.program) == program
    assert place(placed.program, MEMORY) == placed
    assert place(shuffled(program, rng), MEMORY).cost == placed.cost


@pytest.mark.parametrize("room", [1, 1 / 128])
def test_kernels_keep_values_and_their_buffers_fit(room):
    target = replace(ASCEND, spaces=tuple(s._replace(bytes=s.bytes * room, granule=1) for s in ASCEND.spaces))
    memory, rng = memory_of(MEMORY.rules, target), Random(0)
    for _ in range(30):
        program = random_program(rng, 14, control=2, outputs=3, pins=0)
        result, kernels = planned(program, memory, "npu:none")
        assert_same_values(program, result)
        assert not eggjit.validate(result)
        for kernel in kernels:
            assert_buffers_are_sound(kernel)
            assert all(b.offset + b.bytes <= target.space(b.space).bytes for b in kernel.tiling.buffers)


def calls_made(function, *args):
    count = itertools.count()
    sys.setprofile(lambda *_: next(count))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return next(count)


def layers(count):
    """Each has open choices, and all read one weight."""
    b = Builder([TILE] * 2)
    x, w = b.inputs
    while len(b.nodes) < count:
        x = b.add("tanh", [transposed(b, b.add("add", [x, b.add("einsum", [transposed(b, x), w], "ab,bc->ac")]))])
    return b.finish([x])


def test_work_is_linear_up_to_ten_thousand_ops():
    small, large = (calls_made(planned, layers(count), MEMORY, "npu:none") for count in (1000, 10_000))
    assert large < 11 * small


@pytest.mark.parametrize(
    ("result", "fault"),
    [
        ('move(exp(x), "DDR")', "`exp` takes Vec, not DDR"),
        ('exp(move(x, "Vec"))', "an output takes DDR, not Vec"),
        ('move(move(x, "Mat"), "DDR")', "no move from Mat to DDR"),
        ('move(pin(move(x, "Vec"), "Mat"), "DDR")', "`pin` takes Mat, not Vec"),
        ('move(einsum(move(move(x, "Mat"), "Right"), move(move(x, "Mat"), "Left"), "ab,bc->ac"), "DDR")', "einsum"),
        ("item(scan(x, body, 0, 1, 2, False, 1), 0)", "the end of its body takes DDR, not Vec"),
    ],
)
def test_the_verifier_finds(result, fault):
    text = f'def body(x: f32[8, 8]):\n    return move(x, "Vec")\ndef main(x: f32[8, 8]):\n    return {result}'
    with pytest.raises(EggjitError, match=fault):
        verify(eggjit.parse(text), MEMORY)


def test_demand_flows_back_through_a_while_loop():
    step = lambda a, b: lambda carry: (carry[0] + 1, carry[1] + a @ b)
    function = lambda a, b: lax.while_loop(lambda carry: carry[0] < 3, step(a, b), (0, jnp.zeros((8, 8))))[1]
    (kernel,) = kernels_of(function, (8, 8), (8, 8))
    assert kernel.unit == "cube" and not any(kernel.layout.steps[k].depth for k in kernel.layout.moves)


def test_left_and_right_follow_the_product_and_not_the_order_of_operands():
    text = 'def main(b: f32[4, 2], a: f32[8, 4]):\n    return einsum(b, a, "ab,ca->cb")'
    placed = str(place(eggjit.parse(text), MEMORY).program)
    assert [line.split(" = ")[0][-9:] for line in placed.splitlines() if "Left" in line] == ["f32[8, 4]"]


def test_a_chain_of_maps_works_in_one_buffer():
    (kernel,) = kernels_of(lambda x: jnp.tanh(jnp.exp(jnp.sin(x))), (64, 64))
    assert len(kernel.tiling.buffers) == 4 and {b.offset for b in kernel.tiling.buffers} == {0}


def test_a_map_does_not_overwrite_what_it_reads_transposed():
    (kernel,) = kernels_of(lambda x: (lambda y: y + y.T)(jnp.exp(x)), (64, 64))
    assert kernel.tiling.buffers[-1].offset != kernel.tiling.buffers[-2].offset


@pytest.mark.parametrize(
    ("function", "shapes", "count", "cut"),
    [
        (lambda a, b: a @ b, [(1000, 2000), (2000, 3000)], 1, {1000, 2000, 3000}),
        (lambda a, b: a @ b, [(32, 24, 200, 64), (32, 24, 64, 100)], 1, {32, 24, 200, 64, 100}),
        (lambda x: jnp.where(jnp.arange(900)[:, None] > jnp.arange(900), x, 0), [(900, 900)], 1, {900}),
        (lambda a: a @ a.T, [(1000, 2000)], 1, {1000, 2000}),
        (lambda x: x / x.sum(1, keepdims=True), [(5000, 4000)], 1, {5000}),  # a row is read again, so it stays whole
        (lambda x: x / x.sum(1, keepdims=True), [(4, 100_000)], 2, {100_000}),  # too long for that
        (lambda x: (lambda y: y + y.T)(jnp.exp(x)), [(1000, 1000)], 2, {1000}),
        (lambda x: (lambda y: (y.sum(0), y.max(1)))(jnp.exp(x)), [(1000, 2000)], 2, {1000, 2000}),
    ],
)
def test_tiles_shrink_to_fit(function, shapes, count, cut):
    kernels = kernels_of(function, *shapes)
    assert len(kernels) == count and {size for kernel in kernels for size, _ in kernel.tiling.tiles} == cut
    for kernel in kernels:
        assert_buffers_are_sound(kernel)


def test_a_diagonal_is_read_in_tiles():
    program = eggjit.parse('def main(a: f32[300, 200], b: f32[200, 200]):\n    return einsum(a, b, "ab,bb->a")')
    (kernel,) = planned(program, MEMORY, "npu:none")[1]
    assert 200 in dict(kernel.tiling.tiles)


def test_a_loop_whose_carry_does_not_fit_runs_around_its_kernel():
    program = traced(lambda a: lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x), a), (1000, 1000))
    result, (kernel,) = planned(program, MEMORY, "npu:none")
    assert "scan" in [node.op for node in result.nodes] and kernel.tiling.tiles


def test_a_program_without_pins_always_fits():
    for seed in range(60):
        dice = Dice(Random(seed), [1, 3, 200, 300], ["f32", "f32", "i32", "bf16", "bool", "c64"], max_rank=2)
        result, kernels = planned(any_program(dice, 12), MEMORY, "npu:none")
        assert not eggjit.validate(result)
        for kernel in kernels:
            assert_buffers_are_sound(kernel)


def test_the_error_says_what_does_not_fit():
    with pytest.raises(EggjitError, match=r"Vec holds 196,608 bytes.*f32\[1000, 1000\].*4,000,000"):
        kernels_of(lambda x: pin(x, "Vec").reshape(-1) * 2, (1000, 1000))


def test_a_plan_runs_prints_and_can_be_made_again_for_any_target():
    function = lambda q, k, v: jax.nn.softmax(q @ k.T) @ v
    args = list(np.random.default_rng(0).standard_normal((3, 16, 8), np.float32))
    program, report = eggjit.optimize(eggjit.trace(function)(*args), target="ascend910b")
    (kernel,) = report.to_dict()["kernels"]
    assert kernel["unit"] == "mixed" and {tuple(move) for move in kernel["moves"]} <= set(MEMORY.costs)
    for result in (program(*args), evaluate(program, args)[0], eggjit.optimize(program).program(*args)):
        np.testing.assert_allclose(result, function(*args), atol=1e-5)
    assert eggjit.optimize(eggjit.parse(str(program)), target="ascend910b").program == program


def test_a_pin_is_the_identity_to_jax_and_is_kept_by_eggjit():
    function = lambda x: (pin(jnp.exp(x), "cache") * x).sum(1)
    x = np.random.default_rng(0).standard_normal((32, 64), np.float32)
    gradient = jax.grad(lambda x: function(x).sum())
    np.testing.assert_allclose(eggjit.jit(gradient)(x), np.exp(x) * (1 + x), rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(eggjit.jit(function)(x), jax.jit(function)(x), rtol=1e-4, atol=1e-5)
    once = eggjit.optimize(eggjit.trace(function)(x))
    assert ("registers", "cache") in once.report.kernels[0].moves
    assert eggjit.optimize(once.program).program == once.program
    with pytest.raises(EggjitError, match="not the name of a memory space"):
        pin(x, 3)


def test_a_rule_file_changes_the_machine(tmp_path):
    (tmp_path / "newer.rules").write_text("move Acc -> Vec cost 1.5\n")
    program = traced(lambda a: jnp.exp(a @ a), (8, 8))
    (kernel,) = eggjit.optimize(program, tmp_path / "newer.rules", target="ascend910b").report.kernels
    assert ("Acc", "Vec") in kernel.moves and ("Acc", "DDR") not in kernel.moves


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("place p (Vex -> Vec): -x", "mine.rules:1:7.*`Vex`, which is no space"),
        ("move Vec -> Mat cost 0", "not the form of `move`"),
        ("place p (Vec | -> Vec): -x", "not the form of `place`"),
        (f"place p ({', '.join(['Vec | Mat'] * 40)} -> Vec): -x", "over 32 choices"),
        ("".join(f"move Vec -> s{k}\n" for k in range(9)), "over 10 spaces"),
    ],
)
def test_bad_statements_are_refused(text, message, tmp_path):
    (tmp_path / "mine.rules").write_text(text)
    with pytest.raises(EggjitError, match=message):
        eggjit.optimize(traced(jnp.exp, (8, 8)), tmp_path / "mine.rules", target="ascend910b")
