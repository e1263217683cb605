"""Fits a Gaussian mixture by variational inference in NumPyro. `eggjit.jit` stands where `jax.jit` would."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import eggjit

COMPONENTS, DIMENSIONS = 32, 8


def model(points):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(COMPONENTS)))
    with numpyro.plate("components", COMPONENTS):
        means = numpyro.sample("means", dist.Normal(jnp.zeros(DIMENSIONS), 3).to_event(1))
        scales = numpyro.sample("scales", dist.LogNormal(jnp.zeros(DIMENSIONS), 0.5).to_event(1))
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, scales).to_event(1))
    with numpyro.plate("data", len(points)):
        numpyro.sample("points", mixture, obs=points)


svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.05), Trace_ELBO())


def setup(size=4096):
    """The state and the data, for this many points."""
    points = 2 * jax.random.normal(jax.random.key(0), (size, DIMENSIONS))
    return svi.init(jax.random.key(1), points), points


step = svi.update


@eggjit.jit
def fit(state, points):
    """Ten steps in one program. eggjit optimizes the body of the loop."""
    return jax.lax.scan(lambda state, _: step(state, points), state, length=10)


if __name__ == "__main__":
    _, losses = fit(*setup())
    for count, loss in enumerate(losses):
        print(f"step {count}: loss {loss:.1f}")
