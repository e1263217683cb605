"""Run by tests/test_sharding.py, in a process with 8 host devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import eggjit

always = functools.partial(eggjit.jit, kernels="always")
rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=shape).astype(np.float32)


def mesh_of(*shape, kind=AxisType.Auto):
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    return Mesh(devices, ("a", "b")[: len(shape)], axis_types=(kind,) * len(shape))


def placed(mesh, args, specs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs)]


def gathered_elements(text):
    shapes = re.findall(r"\[([\d,]*)\]\S* all-(?:gather|to-all)\(", text)
    return max((np.prod([int(n) for n in shape.split(",")]) for shape in shapes), default=0)


def check(function, args, partials=0, **options):
    """A kernel runs, and nothing is gathered beyond what `jax.jit` gathers, or `partials` results of a reduction."""
    ours, theirs = (jit(function, **options) for jit in (always, jax.jit))
    text, stock = (f.lower(*args).compile().as_text() for f in (ours, theirs))
    assert 'custom_call_target="eggjit_' in text
    assert gathered_elements(text) <= max(gathered_elements(stock), partials)
    results = [jax.tree.leaves(f(*args)) for f in (ours, theirs)]
    for got, wanted in zip(*results, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
        assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)


def gaussian(x, y, v):
    return jnp.exp(-((x[:, None] - y[None]) ** 2).sum(-1)) @ v


def attention(q, k, v):
    return jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), q @ k.mT, -jnp.inf)) @ v


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


POINTS = normal(48, 4), normal(96, 4), normal(96)


@pytest.mark.parametrize(
    ("shape", "specs"),
    [
        ((8,), [P("a"), P(), P()]),
        ((8,), [P(), P("a"), P("a")]),
        ((2, 4), [P("b"), P("a"), P("a")]),
        ((2, 4), [P(None, "b"), P("a", "b"), P("a")]),
        ((3, 2), [P("b"), P("a"), P("a")]),
    ],
)
def test_any_loop_of_a_kernel_may_be_split(shape, specs):
    check(gaussian, placed(mesh_of(*shape), POINTS, specs))


def test_one_array_on_two_loops():
    check(lambda x, v: gaussian(x, x, v), placed(mesh_of(8), POINTS[1:], [P("a"), P()]))


def test_in_and_out_shardings_and_constraints():
    rows, whole = (NamedSharding(mesh_of(8), spec) for spec in (P("a"), P()))
    check(gaussian, POINTS, in_shardings=(rows, whole, whole), out_shardings=rows)
    check(lambda x, *rest: gaussian(lax.with_sharding_constraint(x, rows), *rest), POINTS)
    check(lambda *args: jax.jit(gaussian, in_shardings=(rows, whole, whole))(*args), POINTS)


@pytest.mark.parametrize("specs", [[P("a")] * 3, [P(None, "a"), P(), P()]])
def test_masks_count_from_each_shards_start(specs):
    check(attention, placed(mesh_of(8), [normal(8, 32, 8) for _ in range(3)], specs))


@pytest.mark.parametrize("specs", [[P("a"), P("a")], [P(None, "a"), P()]])
def test_gathers_and_maxima(specs):
    args = normal(32, 512), rng.integers(512, size=32, dtype=np.int32)
    check(jax.value_and_grad(cross_entropy), placed(mesh_of(8), args, specs), partials=8 * 32)


def test_positions_and_nans_across_shards():
    x = np.round(normal(4, 256))
    x[1, 200] = np.nan
    statistics = lambda x: (jnp.exp(x).argmax(1), jnp.exp(x).max(1), jnp.exp(x).sum(1))
    (split,) = placed(mesh_of(8), [x], [P(None, "a")])
    assert 'custom_call_target="eggjit_' in always(statistics).lower(split).compile().as_text()
    for got, wanted in zip(always(statistics)(split), (x.argmax(1), np.exp(x).max(1), np.exp(x).sum(1))):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)


def test_x64_that_has_ended_when_xla_partitions():
    x, y = normal(64), normal(32)
    args = placed(mesh_of(4, 2), [x, y], [P("a"), P("b")])
    with jax.enable_x64():
        traced = always(lambda x, y: jnp.sin(x.astype(float)[:, None] * y + jnp.arange(32)).sum(1)).trace(*args)
    wanted = np.sin(x.astype(float)[:, None] * y + np.arange(32)).sum(1)
    np.testing.assert_allclose(np.asarray(traced.lower().compile()(*args)), wanted, rtol=1e-11)


def test_kernels_in_a_loop_and_under_an_outside_derivative():
    x, y, v = placed(mesh_of(8), POINTS, [P("a"), P(), P()])
    check(lambda x: lax.fori_loop(0, 2, lambda _, x: x + gaussian(x, POINTS[1], POINTS[2])[:, None] / 9, x), [x])
    total = lambda y, x, v: gaussian(x, y, v).sum()
    np.testing.assert_allclose(jax.grad(always(total))(y, x, v), jax.grad(total)(y, x, v), rtol=1e-4, atol=1e-4)


def test_explicit_meshes():
    mesh = mesh_of(2, 4, kind=AxisType.Explicit)
    with jax.set_mesh(mesh):
        args = placed(mesh, POINTS, [P(("a", "b")), P(), P()])
        check(gaussian, args)
        check(jax.grad(lambda *args: gaussian(*args).sum(), (0, 1)), args)
        check(lambda *args: jnp.sort(jax.sharding.reshard(gaussian(*args), P())), args)
        check(
            lambda x, y: (
                jnp.einsum("ik,jk->ij", x, y, out_sharding=P("a", "b")) * gaussian(x, y, y[:, 0])[:, None].sum()
            ),
            args[:2],
        )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shard_map_and_collectives(kind):
    mesh = mesh_of(8, kind=kind)

    def ring(x, y, v):
        def step(carry, _):
            total, y, v = carry
            return (total + gaussian(x, y, v), *lax.ppermute((y, v), "a", [(k, (k + 1) % 8) for k in range(8)])), None

        total = lax.scan(step, (x[:, 0] * 0, y, v), length=8)[0][0]
        return total + lax.axis_index("a"), lax.psum(total.sum(), "a")

    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=P("a"), out_specs=(P("a"), P()))
    args = placed(mesh, POINTS, [P("a")] * 3)
    with jax.set_mesh(mesh):
        check(mapped(ring), args)
        check(jax.grad(lambda *args: mapped(ring)(*args)[1]), args)
        outside = jax.jit(mapped(always(ring)))
        assert "@eggjit_" in outside.lower(*args).as_text()
        np.testing.assert_allclose(outside(*args)[0], jax.jit(mapped(ring))(*args)[0], rtol=1e-4, atol=1e-4)


def test_a_partly_manual_mesh_gets_no_kernel():
    mesh = mesh_of(2, 4)
    mapped = jax.shard_map(gaussian, mesh=mesh, in_specs=(P("a"), P(), P()), out_specs=P("a"), axis_names={"a"})
    args = placed(mesh, POINTS, [P(("a", "b")), P(), P()])
    assert "@eggjit_" not in always(mapped).lower(*args).as_text()
    np.testing.assert_allclose(always(mapped)(*args), gaussian(*POINTS), rtol=1e-4, atol=1e-4)


def test_no_two_split_kernels_share_a_key_in_jaxs_own_cache():
    args = placed(mesh_of(8), POINTS, [P("a"), P(), P()])
    texts = [always(lambda *args: gaussian(*args)).lower(*args).as_text() for _ in range(2)]
    assert len({re.search(r'eggjit_call = "(\w+)"', text)[1] for text in texts}) == 2


def test_a_stacked_axis_may_be_split():
    f = lambda x, y, w: (jnp.stack([jnp.exp(x[:, None] * y), jnp.sin(x[:, None] - y)], -1) * w).sum(1)
    args = normal(16), normal(32), normal(2)
    split = placed(mesh_of(2, 4), args, [P("b"), P(), P("a")])
    np.testing.assert_allclose(always(f)(*split), f(*args), rtol=1e-4, atol=1e-4)
