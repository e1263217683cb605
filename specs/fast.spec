# Rules that hold over the reals only.

case log_of_exp
  given   x: f32[64]
  jax     jnp.log(jnp.exp(x))
  with    numerics=fast
  uses    log_of_exp
  gives   x

case log_of_exp_is_not_stable
  given   x: f32[64]
  jax     jnp.log(jnp.exp(x))
  never   log_of_exp
  has     log(

case exp_of_log
  given   x: f32[64]
  jax     jnp.exp(jnp.log(x))
  with    numerics=fast
  uses    exp_of_log
  gives   x

case product_of_exps
  given   x: f32[64], y: f32[64]
  jax     jnp.exp(x) * jnp.exp(y)
  with    numerics=fast
  uses    product_of_exps
  gives   exp(add(x, y))

case quotient_of_exps
  given   x: f32[64], y: f32[64]
  jax     jnp.exp(x) / jnp.exp(y)
  with    numerics=fast
  uses    quotient_of_exps
  gives   exp(sub(x, y))

case square_of_root
  given   x: f32[64]
  jax     jnp.sqrt(x) ** 2
  with    numerics=fast
  fires   square_of_root
  gives   x

case over_root
  given   x: f32[64], y: f32[64]
  jax     x / jnp.sqrt(y)
  with    numerics=fast
  fires   over_root

case times_zero
  given   x: f32[64]
  jax     x * 0.0
  with    numerics=fast
  uses    times_zero
  gives   full(0.0, (64,), 'f32')

case minus_itself
  given   x: f32[64]
  jax     x - x
  with    numerics=fast
  uses    minus_itself
  gives   full(0.0, (64,), 'f32')

case add_then_subtract
  given   x: f32[64], y: f32[64]
  jax     (x + y) - y
  with    numerics=fast
  uses    add_then_subtract
  gives   x

case exp_of_outer_sum
  given   x: f32[256], y: f32[256]
  jax     jnp.exp(x[:, None] + y).sum(1)
  with    numerics=fast
  uses    exp_of_outer_sum
  saves   20

case expand_distance
  given   x: f32[128, 64], y: f32[128, 64]
  jax     ((x[:, None] - y) ** 2).sum(-1)
  with    numerics=fast
  rules   disable absorb_square
  fires   expand_distance

# Expanding cancels for near points.
case distance_is_not_expanded_by_default
  given   x: f32[128, 64], y: f32[128, 64]
  jax     ((x[:, None] - y) ** 2).sum(-1)
  never   expand_distance, expand_any_sum, expand_sum
  has     sub(

case expand_any_sum
  given   x: f32[256], y: f32[256], v: f32[256]
  jax     (x[:, None] - y) @ v
  with    numerics=fast
  uses    expand_any_sum
  saves   20
