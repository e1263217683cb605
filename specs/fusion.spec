# What goes into a kernel, and where its values are held.

case kernel_sum
  given   x: f32[1024], y: f32[1024]
  jax     jnp.exp(-(x[:, None] - y) ** 2 / 2).sum(1)
  kernels 1
  lacks   f32[1024, 1024]
  needs   views, maps, sums, constants

case kernel_sum_on_a_gpu
  given   x: f32[2048], y: f32[2048]
  jax     jnp.exp(-(x[:, None] - y) ** 2).sum(1)
  with    target=h100 kernels=always
  kernels 1
  lacks   f32[2048, 2048]
  moves   main -> registers, accumulator -> main

case no_kernels_when_asked
  given   x: f32[1024], y: f32[1024]
  jax     jnp.exp(-(x[:, None] - y) ** 2).sum(1)
  with    kernels=never
  kernels 0

case nearest_neighbour
  given   x: f32[1024], y: f32[1024]
  jax     abs(x[:, None] - y).min(1)
  kernels 1
  lacks   f32[1024, 1024]
  needs   folds

case masked_sum
  given   m: f32[128, 128]
  jax     jnp.tril(m).max(1)
  with    kernels=always
  kernels 1
  lacks   iota(
  needs   counts

case delta_inside
  given   m: f32[128, 128], i: i32[128]
  ir      reduce_max(select(one_hot(i, 128), m, neg(m)), (1,))
  with    kernels=always
  kernels 1
  lacks   one_hot(
  needs   deltas

case gather_inside
  given   x: f32[128], i: i32[128, 128]
  ir      reduce_max(gather(x, i, '0,ab->ab'), (1,))
  with    kernels=always
  kernels 1
  lacks   gather(
  needs   gathers

case short_axes_are_written_out
  given   x: f32[128, 3]
  jax     abs(x[:, None] - x).max(-1) + abs(x[:, None] - x).sum(-1)
  with    kernels=always
  rules   disable folds, sums
  kernels 1
  lacks   f32[128, 128, 3]
  needs   short_folds, short_sums

case concatenation_inside
  given   m: f32[128, 128]
  jax     jnp.stack([jnp.exp(m), m], -1).max(1)
  with    kernels=always
  kernels 1
  lacks   concatenate(
  needs   stacks

case padding_inside
  given   m: f32[128, 128, 1]
  jax     jnp.pad(m, ((0, 0), (0, 0), (1, 1))).max(1)
  with    kernels=always
  kernels 1
  lacks   pad(
  needs   margins

case attention
  given   q: f32[512, 32], k: f32[512, 32], v: f32[512, 32]
  jax     jax.nn.softmax(q @ k.T) @ v
  with    kernels=always
  kernels 1
  lacks   f32[512, 512]
  moves   accumulator -> cache

case a_plain_matmul_stays_with_xla
  given   a: f32[256, 256], b: f32[256, 256]
  jax     a @ b
  kernels 0

case complex_numbers_stay_with_xla
  given   z: c64[128, 128]
  jax     (z * z).sum(1)
  with    kernels=always
  kernels 0

case powers_and_remainders_fuse
  given   x: f32[600], y: f32[600]
  jax     ((((x[:, None] - y) % 3) ** 2.0 + 1) ** -1.5).sum(1)
  kernels 1
  lacks   f32[600, 600]

case angles_and_whole_exponents_fuse
  given   x: f32[600], y: f32[600]
  jax     (jnp.arctan2(x[:, None], y) * jnp.abs(y) ** (jnp.arange(600) % 3)[:, None]).max(1)
  kernels 1
  lacks   f32[600, 600]

case mask_is_never_stored_for_a_product
  given   t: f32[900], w: f32[900]
  jax     (t[:, None] <= t).astype(w.dtype) @ w
  kernels 1
  lacks   [900, 900]

case thin_products_fuse
  given   x: f32[20000, 16], a: f32[16, 16], b: f32[16, 16]
  jax     jnp.tanh(jnp.tanh(x @ a) @ b).max(1)
  kernels 1
  lacks   = einsum(
