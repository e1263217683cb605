# Identity, diagonal and one-hot matrices, and padding.

case embedding
  given   i: i32[64], t: f32[512, 32]
  jax     jax.nn.one_hot(i, 512) @ t
  uses    comparison_is_delta, converted_delta, sum_over_delta
  has     gather(
  lacks   [64, 512]

case segment_sum
  given   i: i32[512], x: f32[512, 32]
  jax     jax.nn.one_hot(i, 256).T @ x
  uses    sum_over_index
  has     scatter_add(
  lacks   [512, 256]

case identity_matrix
  given   a: f32[256, 256]
  jax     jnp.eye(256) @ a
  fires   sum_over_delta
  gives   a

case diagonal_matrix
  given   a: f32[256, 256], v: f32[256]
  jax     jnp.diag(v) @ a
  uses    sum_over_delta
  saves   50

case trace_of_a_product
  given   a: f32[256, 256], b: f32[256, 256]
  jax     jnp.trace(a @ b)
  lacks   f32[256, 256] = einsum
  saves   50

case one_update_in_each_row
  given   base: f32[64, 32], u: f32[64], i: i32[64]
  ir      scatter_add(base, u, i, 'a0,a->a')
  fires   scatter_without_collisions

case colliding_updates
  given   base: f32[32], u: f32[64], i: i32[64]
  ir      scatter_add(base, u, i, '0,a->a')
  never   scatter_without_collisions

case product_with_padding
  given   x: f32[8, 256], a: f32[256, 256]
  jax     jnp.pad(x, ((0, 248), (0, 0))) @ a
  uses    product_with_padding
  saves   10

case scaled_padding
  given   x: f32[8, 256], a: f32[256, 256]
  jax     jnp.pad(x, ((0, 248), (0, 0))) * jnp.exp(a)
  uses    scaled_padding
  saves   10

case divided_padding
  given   x: f32[8, 256], a: f32[256, 256]
  jax     jnp.pad(x, ((0, 248), (0, 0))) / jnp.exp(a)
  uses    divided_padding
  saves   10

case negated_padding
  given   x: f32[8, 256]
  jax     -jnp.pad(x, ((0, 248), (0, 0)))
  uses    negated_padding
  has     f32[8, 256] = neg(

case masked_padding
  given   x: f32[8, 256], a: f32[256, 256]
  jax     jnp.where(a > 0, jnp.pad(x, ((0, 248), (0, 0))), 0)
  uses    masked_padding
  saves   10

case sum_of_paddings
  given   x: f32[8, 256], y: f32[8, 256]
  jax     jnp.pad(x, ((0, 248), (0, 0))) - jnp.pad(y, ((0, 248), (0, 0)))
  uses    sum_of_paddings
  has     f32[8, 256] = sub(

case view_of_padding
  given   x: f32[8, 256]
  jax     jnp.pad(x, ((0, 248), (0, 0))).T
  fires   view_of_padding

case gradient_of_a_slice
  given   w: f32[256, 256], x: f32[256, 256]
  jax     jax.grad(lambda w: jnp.tanh(x @ w)[-1].sum())(w)
  saves   20

case scaled_scatter
  given   u: f32[8, 256], i: i32[8], a: f32[256, 256]
  ir      mul(scatter_add(full(0.0, (256, 256), 'f32'), u, i, '0b,a->ab'), exp(a))
  fires   scaled_scatter

case product_with_scatter
  given   u: f32[8, 256], i: i32[8], a: f32[256, 256]
  ir      einsum(scatter_add(full(0.0, (256, 256), 'f32'), u, i, '0b,a->ab'), a, 'ab,ac->bc')
  uses    product_with_scatter
  saves   10

case block_diagonal
  given   a: f32[128, 128], b: f32[128, 128], x: f32[256, 256]
  jax     jax.scipy.linalg.block_diag(a, b) @ x
  fires   product_with_blocks
  saves   1.5

case banded_matrix
  given   x: f32[256, 256]
  jax     (jnp.eye(256, k=1) - 2 * jnp.eye(256) + jnp.eye(256, k=-1)) @ x
  uses    expand_band
  needs   eye_diagonals shifted_diagonals masked_diagonals scaled_diagonals summed_diagonals
  saves   10

case overlapping_diagonals_may_cancel
  given   d: f32[256], e: f32[256], x: f32[256, 256]
  jax     (jnp.diag(d) - jnp.diag(e)) @ x
  never   expand_band

case sparse_matrix
  given   w: f32[300], i: i32[300], j: i32[300], x: f32[256, 16]
  jax     jnp.zeros((256, 256)).at[i, j].add(w) @ x
  uses    sparse_product
  lacks   f32[256, 256]

case filled_diagonal_is_a_mask
  given   x: f32[600]
  jax     jnp.fill_diagonal(jnp.abs(x[:, None] - x), jnp.inf, inplace=False).min(1)
  uses    write_is_mask, scatter_by_iota
  lacks   f32[600, 600]

case write_into_an_argument_stays
  given   x: f32[60, 60]
  jax     x.at[jnp.diag_indices(60)].set(1)
  never   write_is_mask
