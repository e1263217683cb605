# What is known of a value.

case constant_bounds
  ir      full(3, (8,), 'i32')
  holds   is_constant(result) and low(result) == 3
  needs   constant_bounds

case iota_bounds
  ir      iota(8, 'i32')
  holds   low(result) == 0 and high(result) == 7
  needs   iota_bounds

case view_bounds
  ir      view(iota(8, 'i32'), (0,), (8, 2))
  holds   low(result) == 0 and high(result) == 7
  needs   view_bounds

case reshape_bounds
  ir      reshape(iota(8, 'i32'), (4, 2))
  holds   low(result) == 0 and high(result) == 7
  needs   reshape_bounds

case slice_bounds
  ir      slice(iota(8, 'i32'), ((0, 8, 7),))
  holds   low(result) == 0 and high(result) == 7
  needs   slice_bounds

case gather_bounds
  given   i: i32[64]
  ir      gather(iota(8, 'i32'), i, '0,a->a')
  holds   low(result) == 0 and high(result) == 7
  needs   gather_bounds

case select_bounds
  given   p: bool[8]
  ir      select(p, iota(8, 'i32'), full(-1, (8,), 'i32'))
  holds   low(result) == -1 and high(result) == 7
  needs   select_bounds

case maximum_bounds
  given   i: i32[8]
  ir      maximum(i, full(2, (8,), 'i32'))
  holds   low(result) == 2
  needs   maximum_bounds

case minimum_bounds
  given   i: i32[8]
  ir      minimum(i, full(2, (8,), 'i32'))
  holds   high(result) == 2
  needs   minimum_bounds

case add_bounds
  ir      add(iota(8, 'i32'), full(2, (8,), 'i32'))
  holds   low(result) == 2 and high(result) == 9
  needs   add_bounds

case sub_bounds
  ir      sub(full(2, (8,), 'i32'), iota(8, 'i32'))
  holds   low(result) == -5 and high(result) == 2
  needs   sub_bounds

case mul_bounds
  ir      mul(iota(8, 'i32'), full(2, (8,), 'i32'))
  holds   low(result) == 0 and high(result) == 14
  needs   mul_bounds

case a_sum_may_wrap_around
  ir      add(iota(100, 'i8'), full(100, (100,), 'i8'))
  holds   low(result) == -128 and high(result) == 127

case convert_bounds
  ir      convert(iota(8, 'i32'), 'i16')
  holds   low(result) == 0 and high(result) == 7
  needs   convert_bounds

case argmax_bounds
  given   x: f32[64]
  ir      argmax(x, 0, 'i32')
  holds   low(result) == 0 and high(result) == 63
  needs   argmax_bounds

case argmin_bounds
  given   x: f32[64]
  ir      argmin(x, 0, 'i32')
  holds   low(result) == 0 and high(result) == 63
  needs   argmin_bounds

case nonnegative_map
  given   x: f32[64]
  ir      exp(x)
  holds   is_nonnegative(result) and not is_positive(result)
  needs   nonnegative_map

case nonnegative_sum
  given   x: f32[64]
  ir      add(exp(x), square(x))
  holds   is_nonnegative(result)
  needs   nonnegative_sum

case symmetric_part
  given   m: i32[8, 8]
  ir      add(m, view(m, (1, 0), (8, 8)))
  holds   is_symmetric(result)
  needs   symmetric_part

case symmetric_gram
  given   m: i32[8, 8]
  ir      einsum(view(m, (1, 0), (8, 8)), m, 'ab,bc->ac')
  holds   is_symmetric(result)
  needs   symmetric_gram

case symmetric_map
  given   m: i32[8, 8]
  ir      neg(add(m, view(m, (1, 0), (8, 8))))
  holds   is_symmetric(result)
  needs   symmetric_map

case a_difference_is_not_symmetric
  given   m: i32[8, 8]
  ir      sub(m, view(m, (1, 0), (8, 8)))
  holds   not is_symmetric(result)

case symmetric_eye
  ir      one_hot(iota(8, 'i32'), 8)
  holds   is_symmetric(result) and is_diagonal(result)
  needs   symmetric_eye, lower_eye, upper_eye

case lower_masked
  given   m: i32[8, 8]
  ir      select(ge(view(iota(8, 'i32'), (0,), (8, 8)), view(iota(8, 'i32'), (1,), (8, 8))), m, full(0, (8, 8), 'i32'))
  holds   is_lower_triangular(result) and not is_upper_triangular(result)
  needs   lower_masked, lower_mask

case upper_masked
  given   m: i32[8, 8]
  ir      select(le(view(iota(8, 'i32'), (0,), (8, 8)), view(iota(8, 'i32'), (1,), (8, 8))), m, full(0, (8, 8), 'i32'))
  holds   is_upper_triangular(result) and not is_lower_triangular(result)
  needs   upper_masked, upper_mask
