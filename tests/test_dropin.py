"""`eggjit.jit` does what `jax.jit` does. `work` makes each program worth rewriting, so that ours is the one to run."""

import _thread
import functools
import gc
import logging
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import eggjit
from eggjit import residuals, staging

always = functools.partial(eggjit.jit, kernels="always")
rng = np.random.default_rng(0)
X, Y = (jnp.asarray(rng.normal(size=(16, 16)), jnp.float32) for _ in range(2))


def work(x):
    return jnp.tanh(x[:, None] - x[None]).sum(1)


def has_kernel(function, *args, **kwargs):
    return "@eggjit_" in function.lower(*args, **kwargs).as_text()


def assert_same(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted)):
        assert jax.typeof(a) == jax.typeof(b)
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = map(jax.random.key_data, (a, b))
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def check(function, *args, **options):
    fast = always(function, **options)
    assert has_kernel(fast, *args)
    assert_same(fast(*args), jax.jit(function, **options)(*args))


def test_plain_jit_is_untouched():
    chain = lambda: jax.jit(lambda a, v: jax.jit(lambda a, v: a @ a @ v)(a, v)).lower(jnp.eye(256), jnp.ones(256))
    always(work)(X)
    assert chain().as_text().count("-> tensor<256x256xf32>") == 1
    assert not has_kernel(jax.jit(lambda x: jax.jit(work)(x)), X)


def test_xla_gets_the_same_program_when_nothing_is_gained():
    f = lambda x, y: jax.nn.relu(x @ y)
    assert eggjit.jit(f).lower(X, Y).as_text() == jax.jit(f).lower(X, Y).as_text()


def test_pytrees_keywords_and_static_arguments():
    def f(tree, mode, *, scale, self=None, flip=False):
        return {"a": work(tree["x"][0]) * scale, "b": (None, -tree["y"] if flip else len(mode))}

    options = dict(static_argnums=1, static_argnames=("mode", "flip"))
    args, kwargs = ({"x": [X], "y": Y}, "abc"), dict(scale=2.0, flip=True, self=1)
    assert_same(always(**options)(f)(*args, **kwargs), jax.jit(f, **options)(*args, **kwargs))
    assert_same(always(f, static_argnames=iter(["mode"]))(*args, scale=1), jax.jit(f, static_argnums=1)(*args, scale=1))


def test_it_is_a_real_jit_with_the_functions_name():
    def step(x):
        """Words."""
        return work(x)

    step.extra = 1
    fast = eggjit.jit(step)
    assert type(fast) is type(jax.jit(step))
    assert (fast.__name__, fast.__doc__, fast.__wrapped__, fast.extra) == ("step", "Words.", step, 1)
    assert fast.eval_shape(X).shape == X.shape
    assert_same(fast.trace(X).lower().compile()(X), step(X))
    assert "module @jit_step" in fast.lower(X).as_text()


def test_methods_partials_and_callable_objects():
    class Model:
        __slots__ = ()

        @always(static_argnums=0)
        def method(self, x):
            return work(x)

        def __call__(self, x):
            return work(x)

    for f in (Model().method, always(Model().__call__), always(functools.partial(work)), always(jax.jit(work))):
        assert_same(f(X), work(X))
    assert_same(always(jnp.add)(X, Y), X + Y)


def test_it_traces_as_often_as_jit_does():
    traces = []
    f = lambda x: traces.append(1) or work(x)
    for _ in range(3):
        eggjit.jit(f)(X)
    assert len(traces) == 1
    eggjit.jit(f).clear_cache()
    eggjit.jit(f)(X)
    assert len(traces) == 2


def test_a_new_jit_sees_an_edited_rule_file(tmp_path):
    rules = tmp_path / "mine.rules"
    for op in ("sin", "tanh"):
        rules.write_text(f"rule wrong (exact): {op}(x) => x")
        assert_same(eggjit.jit(jnp.sin, rules=rules)(X), X if op == "sin" else jnp.sin(X))


def test_functions_and_their_arrays_are_freed():
    def make():
        table = X + 1
        f = lambda x: work(x * table)
        always(f)(X)
        return weakref.ref(f), weakref.ref(table)

    function, table = make()
    gc.collect()
    assert function() is None
    assert table() is None


def test_donation():
    x = X + 0
    assert_same(always(work, donate_argnames="x")(x), work(X))
    assert x.is_deleted()


def test_weak_types_complex_numbers_and_keys():
    key = jax.random.key(1)
    check(lambda x: work(x + jax.random.uniform(key, x.shape)), X)
    check(lambda x, s: (work(x), s * 2, jnp.sin(s)), X, 1.5)
    check(lambda x: jnp.fft.fft(work(x) * 1j) @ (x + 1j), X)
    check(lambda x, k: (work(x + jax.random.normal(k, x.shape)), jax.random.split(k)), X, jax.random.key(0))
    check(
        lambda x, k: lax.scan(lambda k, r: (jax.random.fold_in(k, 1), work(r)), k, x), X, jax.random.key(0, impl="rbg")
    )
    check(lambda x: (work(x), x[:0].sum(0), x.astype(jnp.float8_e4m3fn).astype(float)), X)


def test_x64():
    with jax.enable_x64():
        x = np.asarray(X, np.float64) / 3
        np.testing.assert_allclose(always(work)(x), work(x), atol=1e-13)


def test_strict_promotion_is_for_the_users_code_only():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        check(lambda x, i: work(jax.nn.one_hot(i, 16) @ x), X, jnp.arange(16))


def test_closed_over_arrays_are_inputs_of_the_program():
    seen = []
    spy = eggjit.Pass("spy", lambda program, job: seen.append(program) or program, before="lookup")
    for table in (X, np.asarray(Y)):
        f = lambda x, table=table: lax.scan(lambda c, _: (work(c * table) / 9, None), x @ table, length=2)[0]
        assert_same(always(f, passes=[spy])(X), f(X))
    assert seen[0] == seen[1]
    assert "data(" not in str(seen[0])


def test_refs():
    def f(ref, x):
        own = jax.new_ref(x)
        own[0] += work(x)[1]
        ref[...] = work(ref[...] + own[...])
        closed[...] += 1
        return ref[0]

    closed, ours, theirs = jax.new_ref(jnp.zeros(())), jax.new_ref(Y), jax.new_ref(Y)
    assert_same(always(f)(ours, X), jax.jit(f)(theirs, X))
    assert_same((ours[...], closed[...]), (theirs[...], jnp.float32(2)))
    assert has_kernel(always(f), ours, X)


def test_effects_run_once_and_in_order(capsys):
    seen = []

    def f(x):
        jax.debug.print("first", ordered=True)
        for _ in range(2):
            io_callback(lambda: seen.append("twice"), None, ordered=True)

        def step(k, y):
            io_callback(lambda k: seen.append(int(k)), None, k, ordered=True)
            return lax.cond(k == 1, lambda: jax.debug.print("inside", ordered=True) or y, lambda: work(y))

        y = lax.fori_loop(0, 3, step, x)
        jax.debug.print("last", ordered=True)
        return work(jax.pure_callback(np.negative, y, y))

    assert has_kernel(always(f), X)
    got = jax.block_until_ready(always(f)(X))
    jax.effects_barrier()
    assert (seen, capsys.readouterr().out.split()) == (["twice", "twice", 0, 1, 2], ["first", "inside", "last"])
    assert_same(got, work(-work(work(X))))


def test_unordered_effects_in_loops_are_not_dropped():
    seen = []

    def f(x):
        note = lambda k: jax.debug.callback(lambda k: seen.append(int(k)), k)
        lax.scan(lambda _, k: (note(k), None), None, jnp.arange(2))
        lax.while_loop(lambda k: k < 4, lambda k: note(k) or k + 1, 2)
        lax.cond(x[0, 0] < 99, note, lambda k: None, 4)
        return work(x)

    assert has_kernel(always(f), X)
    jax.block_until_ready(always(f)(X))
    jax.effects_barrier()
    assert sorted(seen) == [0, 1, 2, 3, 4]


def test_it_can_be_pickled_as_jit_can():
    cloudpickle = pytest.importorskip("cloudpickle")
    copy = cloudpickle.loads(cloudpickle.dumps(always(lambda x: jnp.tanh(x[:, None] - x[None]).sum(1))))
    assert_same(copy(X), work(X))


def test_programs_that_differ_only_in_a_callback_are_not_confused():
    for sign in (1, -1):
        f = lambda x, sign=sign: work(jax.pure_callback(lambda x: sign * x, x, x))
        assert_same(always(f)(X), sign * work(X))


def test_tokens():
    f = lambda x: (work(x), lax.after_all(lax.create_token(), lax.create_token()))
    assert_same(always(f)(X)[0], work(X))


def test_checkify():
    def f(x):
        checkify.check(x[0, 0] > 100, "too small")
        return work(x)

    for checked in (checkify.checkify(always(f)), always(checkify.checkify(f))):
        problem, result = checked(X)
        assert "too small" in problem.get()
        assert_same(result, work(X))


def test_barriers_and_precision_reach_xla():
    a, v = jnp.eye(256), jnp.ones(256)
    squares = lambda f: eggjit.jit(f).lower(a, v).as_text().count("-> tensor<256x256xf32>")
    assert squares(lambda a, v: a @ a @ v) == 0
    assert squares(lambda a, v: lax.optimization_barrier(a @ a) @ v) == 1
    with jax.default_matmul_precision("highest"):
        text = eggjit.jit(lambda a, v: a @ a @ v, kernels="never").lower(a, v).as_text()
    assert text.count("[HIGHEST, HIGHEST]") == text.count("dot_general") == 2
    recomputed = jax.grad(lambda x: (jax.checkpoint(work)(x) ** 2).sum())
    assert "optimization_barrier" in always(recomputed).lower(X).as_text()
    check(recomputed, X)


def test_debug_nans_names_the_op():
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="log"):
        always(lambda x: work(jnp.log(x)))(X)


def test_errors_name_the_users_function():
    def branching(value):
        return value if value.sum() > 0 else -value

    with pytest.raises(jax.errors.TracerBoolConversionError) as ours:
        eggjit.jit(branching)(X)
    with pytest.raises(jax.errors.TracerBoolConversionError) as theirs:
        jax.jit(branching)(X)
    assert str(ours.value) == str(theirs.value)
    with pytest.raises(TypeError, match="Expected a callable"):
        eggjit.jit(3)
    with pytest.raises(eggjit.EggjitError, match="did you mean `stable`"):
        eggjit.jit(work, numerics="stabel")


def test_profiles_keep_scopes_inside_loops_and_branches():
    def step(w, x, _):
        with jax.named_scope("mixer"):
            x = work(x) @ jnp.tanh(w)
        with jax.named_scope("gate"):
            return jax.lax.cond(x[0, 0] > 0, jax.named_scope("open")(jnp.sin), jnp.cos, x), None

    model = always(lambda w, x: lax.scan(functools.partial(step, w), x, length=5)[0])
    text = model.lower(X, Y).as_text(debug_info=True)
    assert has_kernel(model, X, Y) and "mixer/" in text and "gate/cond/branch_1_fun/open/" in text


def test_a_kernel_names_each_scope_that_it_spans():
    model = always(lambda x: jax.named_scope("second")(jnp.exp)(jax.named_scope("first")(work)(x)))
    assert "/first+second/ffi_call" in model.lower(X).as_text(debug_info=True)


def test_a_nan_constant_keeps_its_sign():
    nans = lambda: (jnp.full(3, np.nan), jnp.full(3, -np.nan), -jnp.full(3, np.nan))
    signs = always(lambda x: (work(x), [jnp.signbit(nan) for nan in nans()]))(X)[1]
    assert [bool(sign.all()) for sign in signs] == [False, True, True]


def test_a_stray_file_does_not_replace_a_target_s_rules(tmp_path, monkeypatch):
    (tmp_path / "cpu.rules").write_text("junk")
    monkeypatch.chdir(tmp_path)
    assert has_kernel(always(lambda x: work(x) + 41), X)


def test_profiles_keep_scopes_and_lines():
    def model(x, y):
        with jax.named_scope("encoder"):
            x = work(x)
        with jax.named_scope("decoder"):
            x = jax.pure_callback(np.negative, x, x)
            return jnp.sort(x * y)

    text = always(model).lower(X, Y).as_text(debug_info=True)
    assert {"encoder/ffi_call", "decoder/pure_callback", "decoder/sort"} <= set(
        re.findall(r'jit\(model\)/(.*?)"', text)
    )
    assert f'test_dropin.py":{model.__code__.co_firstlineno + 5}:' in text


@jax.custom_vjp
def clipped(x):
    return x


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
straight_through.defjvp(lambda xs, ts: (straight_through(*xs), ts[0]))


def loss(x):
    return (work(straight_through(x)) * lax.stop_gradient(x) + jnp.sin(x)).sum()


TRANSFORMS = {
    "grad": jax.grad,
    "custom_vjp": lambda f: jax.grad(lambda x: f(clipped(x))),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.cos(x),)),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])),
    "hessian": jax.hessian,
    "scan": lambda f: lambda x: lax.scan(lambda c, s: (c + jax.grad(f)(c * s), f(c)), x, jnp.arange(2.0)),
    "jit": jax.jit,
    "remat": lambda f: jax.grad(jax.checkpoint(f)),
    "per_example": lambda f: lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, 2 * x])),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_inside_and_outside(name):
    transform, x = TRANSFORMS[name], X[0]
    wanted = jax.jit(transform(loss))(x)
    for f in (always(transform(loss)), transform(always(loss)), always(transform(eggjit.jit(loss, numerics="exact")))):
        assert_same(f(x), wanted)
    assert has_kernel(jax.jit(transform(always(loss))), x)


def test_custom_vjp_inside_is_used_from_outside():
    f = lambda x: work(clipped(x))[0]
    assert_same(jax.grad(always(f))(X[0]), jax.grad(f)(X[0]))


def test_export():
    chain = always(lambda a, v: work(a @ a @ v))
    a, v = jnp.asarray(rng.normal(size=(256, 256)) / 16, jnp.float32), jnp.ones(256)
    exported = jax.export.export(chain, platforms=["cpu", "cuda", "tpu"])(a, v)
    assert "custom_call" not in exported.mlir_module()
    assert exported.mlir_module().count("dot_general %arg0, %arg0") == 0
    assert_same(exported.call(a, v), chain(a, v))
    (n,) = jax.export.symbolic_shape("n")
    symbolic = jax.export.export(chain)(jax.ShapeDtypeStruct((n, n), a.dtype), jax.ShapeDtypeStruct((n,), a.dtype))
    assert_same(symbolic.call(X, X[0]), chain(X, X[0]))


def test_another_platform_gets_no_kernel_of_this_one():
    assert "custom_call" not in always(work).trace(X).lower(lowering_platforms=("tpu",)).as_text()
    assert not has_kernel(always(work, target="h100"), X)


def attention(q, k, v):
    return (jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T, -jnp.inf)) @ v).sum()


def gaussian_sum(x, y, v):
    return (jnp.exp(-((x[:, None] - y[None]) ** 2).sum(-1)) @ v).sum()


def projected_cross_entropy(h, w, unused):
    return -jnp.take_along_axis(jax.nn.log_softmax(h @ w.T), jnp.arange(len(h))[:, None], 1).mean()


@pytest.mark.parametrize("f", [attention, gaussian_sum, projected_cross_entropy])
def test_an_outside_derivative_stores_no_pairwise_residuals(f):
    args = [jnp.asarray(rng.normal(size=(512, 16)) / 4, jnp.float32) for _ in range(3)]
    value, backward = jax.vjp(eggjit.jit(f), *args)
    assert max(x.size for x in jax.tree.leaves(backward)) <= 512 * 16
    assert_same((value, backward(jnp.float32(1))), jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*args))


def test_ordinary_models_and_effects_are_not_recomputed():
    shaped = lambda *shapes: [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    mlp = lambda x, up, down: (jax.nn.gelu(x @ up) @ down).sum()
    assert not residuals.are_wide(jax.make_jaxpr(mlp)(*shaped((8192, 256), (256, 1024), (1024, 256))))
    noisy = lambda *args: jax.debug.print("once") or attention(*args)
    assert not residuals.are_wide(jax.make_jaxpr(noisy)(*shaped(*[(512, 16)] * 3)))


@pytest.mark.parametrize("callback", [jax.debug.callback, lambda f: io_callback(f, None)])
def test_effects_in_a_derivative_rule_run_once(callback):
    calls, noisy = [], jax.custom_vjp(lambda x: x)
    noisy.defvjp(lambda x: (x, callback(lambda: calls.append(1))), lambda _, slope: (slope,))
    jax.grad(eggjit.jit(lambda x: work(noisy(x)).sum()))(jnp.ones(512)).block_until_ready()
    jax.effects_barrier()
    assert calls == [1]
    assert residuals.are_wide(jax.make_jaxpr(lambda x: work(jax.nn.relu(x)))(jnp.ones(512)))


def test_debug_nans_in_an_outside_derivative():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="mul"):
        jax.grad(eggjit.jit(lambda x: jnp.sqrt((x[:, None] - x) ** 2).sum()))(jnp.ones(512))


def test_disable_jit_runs_the_function_once_on_values():
    seen = []
    with jax.disable_jit():
        eggjit.jit(lambda x: seen.append(float(x)))(jnp.ones(()))
    assert seen == [1]


def test_filter_jit():
    eqx = pytest.importorskip("equinox")
    f = lambda model, x, mode: (work(jax.vmap(model)(x)), mode)
    model, fast = eqx.nn.MLP(16, 4, 8, 1, key=jax.random.key(0)), always(f, via=eqx.filter_jit)
    assert has_kernel(fast, model, X, "train")
    assert fast(model, X, "train")[1] == "train"
    assert_same(fast(model, X, "train")[0], f(model, X, "train")[0])


def test_filter_jit_traces_a_models_arrays_and_compiles_once():
    eqx, traces = pytest.importorskip("equinox"), []

    class Model(eqx.Module):
        weight: jax.Array

        def __call__(self, x):
            """Its own words."""
            return traces.append(1) or work(x * self.weight).var()

    for weight in (X, Y):
        fast = always(Model(weight), via=eqx.filter_jit)
        assert_same(fast(X), work(X * weight).var())
    assert len(traces) == 1
    assert_same(*(jax.tree.leaves(eqx.filter_grad(lambda f: f(X))(f)) for f in (fast, Model(Y))))
    assert always(Model.__call__, via=eqx.filter_jit).__doc__ == "Its own words."
    assert_same(always(eqx.filter_vmap(work), via=eqx.filter_jit)(X), jax.vmap(work)(X))


def test_nnx_jit():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    f = lambda model, x, mode: work(model(x))
    ours, theirs = (nnx.BatchNorm(16, rngs=nnx.Rngs(0)) for _ in range(2))
    fast = always(f, via=nnx.jit, static_argnums=2)
    assert_same(fast(ours, X, "train"), f(theirs, X, "train"))
    assert_same(ours.mean[...], theirs.mean[...])
    assert has_kernel(fast, ours, X, "train")


def test_a_program_past_the_limit_runs_as_written(monkeypatch, caplog):
    monkeypatch.setattr(staging, "MAX_EQUATIONS", 3)
    with caplog.at_level(logging.WARNING, "eggjit"):
        fast = always(lambda x: work(x) * 77)
        assert not has_kernel(fast, X)
    assert_same(fast(X), work(X) * 77)
    assert "over 3 equations" in caplog.text


def test_an_interrupt_stops_it_and_leaves_nothing_behind(monkeypatch):
    from eggjit.egraph.saturate import Run

    fast, applied, apply = always(lambda x: work(x @ x @ x[0]) * 78), [], Run.apply

    def interrupting(*args):
        applied.append(1)
        _thread.interrupt_main()
        return apply(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "apply", interrupting)
        fast(X)
    assert len(applied) == 1
    assert has_kernel(fast, X)


def test_it_can_be_disabled(monkeypatch):
    monkeypatch.setenv("EGGJIT_DISABLE", "1")
    assert not has_kernel(always(work), X)
