"""Trains an Equinox encoder with a contrastive loss. `via=` keeps what `filter_jit` does with other leaves."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import eggjit

VIA = eqx.filter_jit
optimizer = optax.adam(1e-3)


def setup(size=1024):
    """The state and the data, for this many pairs."""
    keys = jax.random.split(jax.random.key(0), 3)
    encoder = eqx.nn.MLP(32, 16, width_size=128, depth=2, activation=jax.nn.silu, key=keys[0])
    x = jax.random.normal(keys[1], (size, 32))
    pairs = x, x + 0.3 * jax.random.normal(keys[2], x.shape)
    return (encoder, optimizer.init(eqx.filter(encoder, eqx.is_array))), pairs


def loss(encoder, pairs):
    left, right = (z / jnp.linalg.norm(z, axis=1, keepdims=True) for z in map(jax.vmap(encoder), pairs))
    return optax.softmax_cross_entropy_with_integer_labels(left @ right.T / 0.1, jnp.arange(len(left))).mean()


def step(state, pairs):
    encoder, moments = state
    value, grads = eqx.filter_value_and_grad(loss)(encoder, pairs)
    updates, moments = optimizer.update(grads, moments)
    return (eqx.apply_updates(encoder, updates), moments), value


if __name__ == "__main__":
    train = eggjit.jit(step, via=VIA)
    state, pairs = setup()
    for count in range(10):
        state, value = train(state, pairs)
        print(f"step {count}: loss {value:.4f}")
