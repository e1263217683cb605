"""Trains a small transformer, written in Flax, with Optax. `eggjit.jit` stands where `jax.jit` would."""

import flax.linen as nn
import jax
import optax

import eggjit

VOCABULARY, WIDTH = 256, 64


class Transformer(nn.Module):
    layers: int = 2

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        for _ in range(self.layers):
            attention = nn.MultiHeadDotProductAttention(num_heads=4, use_bias=False)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
            x += nn.Dropout(0.1, deterministic=False)(nn.Dense(WIDTH)(hidden))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


model = Transformer()
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))


def setup(size=256):
    """The state and the data, for sequences of this length."""
    key = jax.random.key(0)
    tokens = jax.random.randint(key, (4, size + 1), 0, VOCABULARY)
    params = jax.jit(model.init)(key, tokens[:, :-1])
    return (params, optimizer.init(params), key), tokens


def step(state, tokens):
    params, moments, key = state
    key, dropout = jax.random.split(key)

    def loss(params):
        logits = model.apply(params, tokens[:, :-1], rngs={"dropout": dropout})
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    value, grads = jax.value_and_grad(loss)(params)
    updates, moments = optimizer.update(grads, moments, params)
    return (optax.apply_updates(params, updates), moments, key), value


if __name__ == "__main__":
    train = eggjit.jit(step, donate_argnums=0)
    state, tokens = setup()
    for count in range(10):
        state, loss = train(state, tokens)
        print(f"step {count}: loss {loss:.4f}")
