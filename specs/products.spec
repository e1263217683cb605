# Sums of products, in any spelling.

case chain_times_vector
  given   a: f32[256, 256], b: f32[256, 256], v: f32[256]
  jax     a @ b @ v
  uses    open_only_product, split_product
  lacks   f32[256, 256]
  saves   100

case chain_spelt_with_broadcasts
  given   a: f32[64, 64], b: f32[64, 64], v: f32[64]
  jax     ((a[:, :, None] * b).sum(1) * v).sum(1)
  uses    sum_is_einsum, absorb_view
  saves   20

case chain_in_a_loop
  given   a: f32[256, 256], b: f32[256, 256], vs: f32[3, 256]
  jax     lax.map(lambda v: a @ b @ v, vs)
  saves   50

case exact_keeps_the_order
  given   a: f32[256, 256], b: f32[256, 256], v: f32[256]
  jax     a @ b @ v
  with    numerics=exact
  has     f32[256, 256] = einsum(

# Another order could overflow where this one does not.
case float16_keeps_the_order
  given   a: f16[256, 256], b: f16[256, 256], v: f16[256]
  jax     a @ b @ v
  has     f16[256, 256] = einsum(

case barrier_keeps_the_order
  given   a: f32[256, 256], b: f32[256, 256], v: f32[256]
  jax     lax.optimization_barrier(a @ b) @ v
  has     f32[256, 256] = einsum(

case product_with_two_users
  given   a: f32[256, 256], b: f32[256, 256], v: f32[256]
  jax     a @ b @ v, v @ (a @ b)
  uses    open_product
  lacks   f32[256, 256]

case sum_of_one_term
  given   m: f32[64, 1]
  jax     m.sum(1)
  fires   einsum_is_view
  lacks   einsum

case common_factor
  given   a: f32[256, 256], b: f32[256, 256], c: f32[256, 256]
  jax     a @ b + a @ c
  uses    factor_sum
  saves   1.9

case common_factor_with_a_scale
  given   a: f32[256, 256], b: f32[256, 256], c: f32[256, 256]
  jax     2 * (a @ b) - a @ c
  uses    factor_scaled_first
  saves   1.9

case common_factor_with_the_other_scaled
  given   a: f32[256, 256], b: f32[256, 256], c: f32[256, 256]
  jax     a @ b - 3 * (a @ c)
  uses    factor_scaled_second
  saves   1.9

case common_factor_with_two_scales
  given   a: f32[256, 256], b: f32[256, 256], c: f32[256, 256]
  jax     2 * (a @ b) - 3 * (a @ c)
  uses    factor_scaled_both
  saves   1.9

case centring_matrix
  given   a: f32[256, 256]
  jax     (jnp.eye(256) - 1 / 256) @ a
  uses    expand_around_identity
  saves   20

case thin_products_share_a_read
  given   x: f32[256, 256], a: f32[256, 4], b: f32[256, 4]
  jax     x @ a, x @ b
  fires   merge_siblings

case vector_through_two_products
  given   a: f32[256, 256], b: f32[256, 256], v: f32[256]
  jax     (a @ b) @ (b @ a) @ v
  fires   apply_in_turn
  lacks   f32[256, 256]

case outer_product_times_vector
  given   u: f32[256], w: f32[256], v: f32[256]
  jax     jnp.outer(u, w) @ v
  fires   outer_product
  lacks   f32[256, 256]
  saves   50

case outer_product_as_an_einsum
  given   u: f32[256], w: f32[256], v: f32[256]
  jax     jnp.einsum('i,j->ij', u, w) @ v
  uses    absorb_outer_product
  lacks   f32[256, 256]

case square_of_outer_product
  given   u: f32[256], w: f32[256], v: f32[256]
  jax     jnp.outer(u, w) ** 2 @ v
  uses    square_of_outer_product
  saves   50

case power_of_outer_product
  given   u: f32[256], w: f32[256], v: f32[256]
  jax     jnp.outer(u, w) ** 3 @ v
  uses    power_of_outer_product
  saves   50

case sum_of_squares
  given   a: f32[256, 256]
  jax     (a ** 2).sum(1)
  fires   absorb_square

case scale_moves_out
  given   a: f32[256, 256], b: f32[256, 256], v: f32[256]
  jax     (3 * (a @ b)) @ v
  uses    absorb_scale
  fires   scale_after
  lacks   f32[256, 256]

case trace_of_a_product
  given   a: f32[256, 256], b: f32[256, 256]
  jax     ((a @ b) * jnp.exp(b)).sum()
  fires   absorb_product

case negation_moves_out
  given   a: f32[256, 256], b: f32[256, 256], v: f32[256]
  jax     -(a @ b) @ v
  uses    negate_after
  lacks   f32[256, 256]

case row_divisor_moves_out
  given   a: f32[256, 256], b: f32[256, 256], v: f32[256]
  jax     (a @ b / v[:, None]) @ v
  uses    divide_after
  lacks   f32[256, 256]

case kronecker_product
  given   a: f32[24, 24], b: f32[24, 24], v: f32[576]
  jax     jnp.kron(a, b) @ v
  uses    absorb_reshape
  lacks   f32[576, 576]
  saves   5

case low_rank_update
  given   w: f32[256, 256], a: f32[256, 4], b: f32[4, 256], x: f32[2, 256]
  jax     jnp.tanh(x) @ (w + a @ b)
  uses    expand_sum
  fires   release_seal
  lacks   f32[256, 256]
  lacks   move(

# Distributing would lose every digit where a is near b.
case difference_is_not_expanded
  given   a: f32[256, 256], b: f32[256, 256], v: f32[256]
  jax     (a - b) @ v
  never   expand_sum
  has     sub(

case variance_keeps_two_passes
  given   x: f32[4096]
  jax     ((x - x.mean()) ** 2).mean()
  never   expand_sum
  has     f32[4096] = sub(

case product_without_a_sum
  given   a: f32[256, 256], b: f32[256, 256]
  ir      einsum(a, b, 'ab,ab->ab')
  fires   einsum_is_product

case same_product_transposed
  given   a: f32[256, 256], b: f32[256, 256]
  jax     a @ b, b.T @ a.T
  uses    same_product_transposed
  saves   1.9

case bfloat16_trace
  given   a: bf16[128, 128], b: bf16[128, 128]
  jax     jnp.trace(a @ b)
  uses    widen_masked
  saves   10

case bfloat16_mean
  given   x: bf16[256, 64], w: bf16[64, 256], b: bf16[256]
  jax     (x @ w + b).mean(0)
  uses    widen_product widen_arithmetic
  saves   10

case bfloat16_row_sums
  given   q: bf16[256, 8], k: bf16[256, 8], v: bf16[256, 8]
  jax     (q @ k.T) @ v / (q @ k.T).sum(1, keepdims=True)
  uses    widen_shared_product
  lacks   [256, 256]

case rounding_on_purpose_stays
  given   a: f32[64, 64], b: f32[64, 64]
  jax     (a @ b).astype(jnp.bfloat16).astype(jnp.float32).sum()
  has     bf16

case transposed_product
  given   a: f32[64, 32], b: f32[32, 48]
  jax     (a @ b).T
  uses    transpose_of_product
  lacks   view

case norms_of_flattened_outer_products
  given   x: f32[32, 64], g: f32[32, 64]
  jax     (jax.vmap(jnp.outer)(x, g).reshape(32, -1) ** 2).sum(1)
  uses    square_before_reshape
  saves   10
