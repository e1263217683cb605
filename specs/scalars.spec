# Identities of single elements, and the look-alikes that must be left alone.

case fold_constants
  given   x: f32[64]
  jax     x * (jnp.full(64, 2.0) + 3)
  uses    fold_constants
  gives   mul(x, full(5.0, (64,), 'f32'))

case add_negative_zero
  given   x: f32[64]
  jax     x + -0.0
  with    numerics=exact
  uses    add_negative_zero
  gives   x

case add_zero
  given   x: f32[64]
  jax     x + 0.0
  uses    add_zero
  gives   x

# -0 + 0 is +0.
case add_zero_is_not_exact
  given   x: f32[64]
  jax     x + 0.0
  with    numerics=exact
  never   add_zero, add_negative_zero
  has     add(

case subtract_zero
  given   x: f32[64]
  jax     x - 0.0
  uses    subtract_zero
  gives   x

case times_one
  given   x: f32[64]
  jax     1.0 * x
  uses    times_one
  gives   x

case over_one
  given   x: f32[64]
  jax     x / 1.0
  uses    over_one
  gives   x

case over_power_of_two
  given   x: f32[64]
  jax     x / 8
  with    numerics=exact
  uses    over_power_of_two
  gives   mul(x, full(0.125, (64,), 'f32'))

case over_constant
  given   x: f32[64]
  jax     x / 3
  uses    over_constant
  gives   mul(x, full(0.3333333432674408, (64,), 'f32'))

case over_constant_is_not_exact
  given   x: f32[64]
  jax     x / 3
  with    numerics=exact
  has     div(

case integer_times_zero
  given   i: i32[64]
  jax     i * 0
  uses    integer_times_zero
  gives   full(0, (64,), 'i32')

# An infinity or a NaN times zero is NaN.
case float_times_zero_stays
  given   x: f32[64]
  jax     x * 0.0
  never   integer_times_zero, times_zero
  has     mul(

case double_negation
  given   x: f32[64]
  jax     -(-x)
  uses    double_negation
  gives   x

case times_itself
  given   x: f32[64]
  jax     x * x
  fires   times_itself

case second_power
  given   x: f32[64]
  jax     x ** 2
  uses    second_power
  gives   square(x)

case maximum_of_lowest
  given   x: f32[64]
  jax     jnp.maximum(x, -jnp.inf)
  uses    maximum_of_lowest
  gives   x

case minimum_of_highest
  given   x: f32[64]
  jax     jnp.minimum(jnp.inf, x)
  uses    minimum_of_highest
  gives   x

case absolute_of_nonnegative
  given   i: i32[64]
  jax     abs(jnp.maximum(i, 0))
  uses    absolute_of_nonnegative
  gives   maximum(i, full(0, (64,), 'i32'))

case convert_through
  given   x: bf16[64]
  jax     x.astype('float32').astype('bfloat16')
  uses    convert_through
  gives   x

case rounding_conversion_stays
  given   x: f32[64]
  jax     x.astype('bfloat16').astype('float32')
  never   convert_through
  has     bf16

case select_true
  given   x: f32[64], y: f32[64]
  jax     lax.select(jnp.full(64, True), x, y)
  uses    select_true
  gives   x

case select_false
  given   x: f32[64], y: f32[64]
  jax     lax.select(jnp.full(64, False), x, y)
  uses    select_false
  gives   y

case select_same
  given   p: bool[64], x: f32[64]
  jax     lax.select(p, x, x)
  uses    select_same
  gives   x

case and_true
  given   p: bool[64]
  jax     p & True
  uses    and_true
  gives   p

case and_itself
  given   p: bool[64]
  jax     p & p
  uses    and_itself
  gives   p

case or_false
  given   p: bool[64]
  jax     p | False
  uses    or_false
  gives   p

case select_of_booleans
  given   p: bool[64]
  ir      select(p, full(True, (64,), 'bool'), full(False, (64,), 'bool'))
  uses    select_of_booleans
  gives   p

case equal_to_itself
  given   i: i32[64]
  jax     i == i
  uses    equal_to_itself
  gives   full(True, (64,), 'bool')

case nan_is_not_equal_to_itself
  given   x: f32[64]
  jax     x == x
  never   equal_to_itself
  has     eq(

case never_less
  given   i: i32[64]
  jax     jnp.maximum(i, 0) < 0
  uses    never_less
  gives   full(False, (64,), 'bool')

case always_less
  given   i: i32[64]
  jax     jnp.minimum(i, 9) < 10
  uses    always_less
  gives   full(True, (64,), 'bool')

case always_at_most
  given   i: i32[64]
  jax     jnp.minimum(i, 9) <= 9
  uses    always_at_most
  gives   full(True, (64,), 'bool')

case always_at_least
  given   i: i32[64]
  jax     jnp.maximum(i, 0) >= 0
  uses    always_at_least
  gives   full(True, (64,), 'bool')

case undecided_comparison
  given   i: i32[64]
  jax     jnp.minimum(i, 10) < 10
  never   always_less, never_less
  has     lt(

case maximum_decided
  jax     jnp.maximum(jnp.arange(64), 0)
  uses    maximum_decided
  gives   iota(64, 'i32')

case minimum_decided
  jax     jnp.minimum(jnp.arange(64), 63)
  uses    minimum_decided
  gives   iota(64, 'i32')

case masked_twice
  given   x: f32[8, 8]
  jax     jnp.tril(jnp.tril(x))
  uses    select_twice

case whole_power
  given   x: f32[9000]
  jax     x**2.0 + x**-3.0
  uses    whole_power
  lacks   = pow(

case half_power
  given   x: bf16[9000]
  jax     x**-1.5
  uses    half_power
  lacks   = pow(

case other_powers_stay
  given   x: f32[64]
  jax     x**0.75 + x**40.0
  never   whole_power, half_power
