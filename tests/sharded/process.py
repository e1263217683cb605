"""One of two processes that share a mesh. Its arguments are the coordinator's port and its own number."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib import _jax

import eggjit

address = f"127.0.0.1:{sys.argv[1]}"
# JAX has no setting for where its collectives listen.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, int(sys.argv[2]), cluster_detection_method="deactivate", coordinator_bind_address=address
)
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("rows",)), jax.P("rows"))
x, y = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)
split = jax.make_array_from_callback(x.shape, rows, lambda index: x[index])
density = lambda x, y: jnp.exp(-((x[:, None] - y) ** 2)).sum(0)
summed = lambda x, y: jax.lax.psum(density(x, y), "rows")
mapped = jax.shard_map(summed, mesh=rows.mesh, in_specs=(rows.spec, jax.P()), out_specs=jax.P())
for function in (density, mapped):
    fast = eggjit.jit(function, kernels="always")
    text = fast.lower(split, y).compile().as_text()
    assert ('custom_call_target="eggjit_' in text) == (function is mapped)
    assert "all-gather" not in text
    np.testing.assert_allclose(fast(split, y).addressable_data(0), np.exp(-((x[:, None] - y) ** 2)).sum(0), rtol=1e-5)
jax.distributed.shutdown()
