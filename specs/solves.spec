# An inverse that is only multiplied becomes a solve.

case inverse_times_vector
  given   a: f32[128, 128], v: f32[128]
  jax     jnp.linalg.inv(a @ a.T + 128 * jnp.eye(128)) @ v
  uses    multiply_before_solving
  lacks   f32[128, 128] = triangular_solve

case vector_times_inverse
  given   a: f32[128, 128], v: f32[128]
  jax     v @ jnp.linalg.inv(a @ a.T + 128 * jnp.eye(128))
  uses    solve_other_factor
  lacks   f32[128, 128] = triangular_solve

case inverse_that_is_returned
  given   a: f32[32, 32]
  jax     jnp.linalg.inv(a)
  has     f32[32, 32] = triangular_solve
