"""The tuner, on the device at hand. Its clock is replaced, so that no test depends on a timing."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eggjit
from eggjit import cache, pipeline, tuning
from eggjit.ir.control import KERNEL_CALLS
from eggjit.targets import load_target, target_at_hand
from eggjit.timing import agrees
from eggjit.tuning import profile, programs, trials

TARGET = load_target(target_at_hand())
SIZE = 1500 if TARGET.platform == "cpu" else 8000
RNG = np.random.default_rng(0)
ARGS = RNG.standard_normal((SIZE, 3), np.float32), RNG.standard_normal(SIZE, np.float32)


def gaussian(x, v):
    return jnp.exp(-((x[:, None] - x[None]) ** 2).sum(-1)) @ v


def kernels(program):
    return list(programs.kernels_in(program))


class Clock:
    """Gives each program that is timed the seconds that `price` says, and lists them."""

    def __init__(self, monkeypatch):
        self.timed, self.price = [], lambda program: 1.0 if kernels(program) else 2.0
        real, sources = trials.compiled, {}

        def compiled(program, device):
            function = real(program, device)
            sources[function] = program
            return function

        def seconds(function, args):
            self.timed.append(sources[function])
            return self.price(sources[function])

        monkeypatch.setattr(trials, "compiled", compiled)
        monkeypatch.setattr(trials, "seconds", seconds)


@pytest.fixture
def clock(monkeypatch, tmp_path):
    monkeypatch.setenv("EGGJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "MAX_SCHEDULES", 2)
    monkeypatch.setattr(cache, "edited_since_import", lambda: False)
    return Clock(monkeypatch)


def tuned(function=gaussian, args=ARGS, tune=1000, **options):
    pipeline.results.clear()
    return eggjit.optimize(eggjit.trace(function)(*args), target=TARGET, tune=tune, **options)


def test_the_quickest_schedule_wins_and_is_saved(clock):
    (start,) = kernels(tuned(tune=False).program)
    clock.price = lambda program: {(): 3.0, (start.attrs,): 2.0}.get(tuple(k.attrs for k in kernels(program)), 1.0)
    program, report = tuned()
    (kernel,) = kernels(program)
    assert kernel.attrs[3] != start.attrs[3] and report.kernels[0].settings == dict(kernel.attrs[3])
    assert agrees(program(*ARGS), gaussian, ARGS)
    clock.timed.clear()
    assert tuned().program == program and not clock.timed


def test_a_kernel_that_only_ties_with_xla_is_dropped(clock):
    clock.price = lambda program: 1.0
    program, report = tuned()
    assert not kernels(program) and not report.kernels and "went to XLA: it took" in report.notes[0]
    assert agrees(program(*ARGS), gaussian, ARGS)
    assert kernels(tuned(kernels="always").program)


def test_a_wrong_kernel_is_dropped(clock, monkeypatch):
    call = KERNEL_CALLS[TARGET.platform]
    monkeypatch.setitem(KERNEL_CALLS, TARGET.platform, lambda *args: [1.1 * y for y in call(*args)])
    with pytest.warns(UserWarning, match="disagreed"):
        program, report = tuned()
    assert not kernels(program) and "differed" in report.notes[0]


def test_a_result_that_is_all_cancellation_is_not_taken_for_wrong():
    args = [jnp.asarray(RNG.standard_normal((64, 999), np.float32))]
    centred = lambda x: x - x.mean(1, keepdims=True)
    theirs, reordered = (lambda x: [centred(x).sum(1)]), (lambda x: [centred(x)[:, ::-1].cumsum(1)[:, -1]])
    assert trials.distance(*(np.asarray(f(*args)[0]) for f in (reordered, theirs))) > 0.1
    assert trials.agree(reordered, theirs, args, 1e-3)
    assert not trials.agree(lambda x: [centred(x)[:, 1:].sum(1)], theirs, args, 1e-3)


def test_a_spent_budget_times_nothing_and_is_not_remembered(clock):
    program, _ = tuned(tune=1e-9)
    assert not clock.timed and bool(kernels(program)) == (TARGET.platform == "cpu")
    assert not eggjit.optimize(eggjit.trace(gaussian)(*ARGS), target=TARGET, tune=1e-9).report.cached


def test_tuning_is_on_by_default_only_on_a_gpu(clock):
    tuned(tune=None)
    assert bool(clock.timed) == (TARGET.platform == "cuda")


def test_another_form_can_win(clock):
    chain, args = (
        (lambda a, b, c: a @ b @ c),
        [np.ones(shape, np.float32) for shape in [(2048, 2048)] * 2 + [(2048, 1024)]],
    )
    written = eggjit.trace(chain)(*args)
    assert tuned(chain, args, tune=False).program != written
    clock.price = lambda program: 1.0 if program == written else 2.0
    program, report = tuned(chain, args)
    assert program == written and "another form" in report.notes[-1]


def test_a_region_too_large_for_xla_is_compared_at_a_smaller_size(clock, monkeypatch):
    monkeypatch.setattr(trials, "free_bytes", lambda device: 1 << 27)
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(300_001, 3), (300_001,)]]
    assert kernels(tuned(args=args).program)
    size = min(program.input_types[0].shape[0] for program in clock.timed)
    assert size < 8192 and size % trials.SIZE_STEP == 300_001 % trials.SIZE_STEP


def test_effects_do_not_run_in_trials(clock):
    calls = []

    def noisy(x, v):
        jax.debug.callback(calls.append, v[0])
        return gaussian(x, v)

    jax.block_until_ready(jax.jit(lambda *args: eggjit.jit(noisy, tune=1000)(*args))(*ARGS))
    jax.effects_barrier()
    assert clock.timed and len(calls) == 1


def test_trial_indices_are_in_range_and_spread():
    program = eggjit.trace(lambda table, at, keep: jnp.where(keep, table[at], 0))(
        np.ones(50, np.float32), np.ones(4000, np.int32), np.ones(4000, bool)
    )
    _, at, keep = trials.arguments(program, jax.devices()[0])
    assert set(np.asarray(at)) == set(range(50)) and 0.5 < keep.mean() < 1


def test_kernels_that_repeat_a_value_go_to_xla_together():
    body = "def {}(x0: f32[64, 64]):\n v0: f32[64, 64] = {}(x0)\n v1: f32[64] = {}(v0, (1,))\n return v1\n".format
    bodies = body("a", "tanh", "reduce_max") + body("b", "tanh", "reduce_sum") + body("c", "exp", "reduce_sum")
    calls = "".join(f" k{n} = kernel(x0, {n}, 'cpu', ((0,),), ())\n y{n} = item(k{n}, 0)\n" for n in "abc")
    program = eggjit.parse(f"{bodies}def main(x0: f32[64, 64]):\n{calls} return ya, yb, yc\n")
    assert sorted(map(len, programs.teams(program))) == [1, 2]


def test_progress_shows_on_a_terminal_and_is_wiped(clock, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    tuned()
    assert "kernel 1 of 1" in terminal.getvalue() and terminal.getvalue().endswith("\r\x1b[K")


@pytest.mark.skipif(TARGET.platform == "cuda", reason="needs a machine without a GPU")
def test_a_target_that_is_not_at_hand_keeps_its_starting_schedules():
    program = eggjit.trace(gaussian)(*ARGS)
    asked = eggjit.optimize(program, target="h100", tune=True)
    assert asked.program == eggjit.optimize(program, target="h100").program
    assert "no device for `h100`" in asked.report.notes[-1]


def test_the_real_clock_gives_a_right_result():
    assert agrees(tuned(tune=1).program(*ARGS), gaussian, ARGS)


def test_a_measured_profile_loads(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(profile.profile_text(64))
    mine = load_target(path)
    assert mine.platform == TARGET.platform and mine.matmul_rate != TARGET.matmul_rate
    assert mine.spaces[0].bandwidth != TARGET.spaces[0].bandwidth and mine.spaces[1:] == TARGET.spaces[1:]
