"""Tunes coupled oscillators toward synchrony, by differentiating through an adaptive Diffrax solver."""

import diffrax
import jax
import jax.numpy as jnp

import eggjit


def kuramoto(t, phases, args):
    frequencies, coupling = args
    return frequencies + coupling * jnp.sin(phases[None] - phases[:, None]).mean(1)


def setup(size=512):
    """The coupling and the data, for this many oscillators."""
    return jnp.float32(1.0), jax.random.normal(jax.random.key(0), (2, size))


def disorder(coupling, data):
    phases, frequencies = data
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(kuramoto),
        diffrax.Tsit5(),
        t0=0.0,
        t1=2.0,
        dt0=0.1,
        y0=phases,
        args=(frequencies, coupling),
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-4),
        max_steps=64,
    )
    return 1 - jnp.abs(jnp.exp(1j * solution.ys[-1]).mean())


def step(coupling, data):
    value, slope = jax.value_and_grad(disorder)(coupling, data)
    return coupling - slope, value


if __name__ == "__main__":
    tune = eggjit.jit(step)
    coupling, data = setup()
    for count in range(5):
        coupling, value = tune(coupling, data)
        print(f"step {count}: coupling {coupling:.3f}, disorder {value:.4f}")
