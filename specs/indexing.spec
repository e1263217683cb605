# Slices and gathers move toward the inputs.

case slice_of_constant
  ir      slice(full(1.0, (64,), 'f32'), ((0, 4, 1),))
  uses    slice_of_constant
  gives   full(1.0, (4,), 'f32')

case slice_of_slice
  given   x: f32[64]
  jax     x[8:40][4:8]
  uses    slice_of_slice
  gives   slice(x, ((12, 16, 1),))

case slice_of_view
  given   x: f32[64]
  jax     jnp.broadcast_to(x, (64, 64))[:4, :8]
  uses    slice_of_view
  lacks   f32[64, 64]

case slice_of_concatenation
  given   x: f32[64], y: f32[64]
  jax     jnp.concatenate([x, y])[64:]
  uses    slice_of_concatenation
  gives   y

case slice_across_a_seam
  given   x: f32[64], y: f32[64]
  jax     jnp.concatenate([x, y])[60:70]
  never   slice_of_concatenation

case one_element_of_a_product
  given   a: f32[256, 256], b: f32[256, 256]
  jax     jnp.tanh(a @ b)[2:3, 2:3]
  uses    slice_through
  lacks   f32[256, 256]
  saves   1000

case slice_stops_at_a_reduced_axis
  given   a: f32[256, 256]
  jax     jax.nn.softmax(a)[:, :1]
  has     f32[256, 256] = exp(

case gather_by_view
  given   x: f32[64], i: i32[8]
  ir      gather(x, view(i, (0,), (8, 64)), '0,ab->ab')
  uses    gather_by_view
  has     f32[8] = gather(

case gather_of_view
  given   x: f32[64], i: i32[8]
  ir      gather(view(x, (0,), (64, 64)), i, '0b,a->ab')
  uses    gather_of_view
  has     f32[8] = gather(

case gather_of_iota
  given   i: i32[8]
  ir      gather(iota(64, 'i32'), i, '0,a->a')
  fires   gather_of_iota

case gather_by_iota
  given   a: f32[256, 256]
  ir      gather(a, iota(256, 'i32'), '0b,a->ab')
  uses    gather_by_iota
  gives   a

case rows_of_a_product
  given   a: f32[256, 256], b: f32[256, 256], i: i32[4]
  jax     jnp.tanh(a @ b)[i]
  uses    gather_through_map, gather_through_einsum
  lacks   f32[256, 256]
  saves   50

case diagonal_of_a_map
  given   a: f32[256, 256], b: f32[256, 256]
  jax     jnp.diag(jnp.exp(a @ b))
  fires   diagonal_through_map
  lacks   f32[256, 256]
  saves   100

case repeated_rows_are_multiplied_once
  given   x: f32[16, 64], i: i32[512], w: f32[64, 64]
  jax     x[i] @ w
  uses    gather_after_einsum
  saves   5

case repeated_rows_are_mapped_once
  given   x: f32[16, 64], i: i32[512]
  jax     jnp.tanh(x[i])
  uses    gather_after_map
  has     f32[16, 64] = tanh(

case scatter_by_iota
  given   base: f32[64, 32], u: f32[64], i: i32[64]
  ir      scatter_add(base, u, iota(64, 'i32'), i, '01,a,a->a')
  fires   scatter_by_iota

case scatter_by_view
  given   base: f32[64, 32], u: f32[8, 32], i: i32[8]
  ir      scatter_add(base, u, view(i, (0,), (8, 32)), '0b,ab->ab')
  fires   scatter_by_view

case scatter_over_a_whole_axis
  given   x: f32[64, 32], u: f32[64, 32]
  jax     x.at[:, jnp.arange(32)].add(u)
  uses    scatter_in_order
  lacks   scatter_add

case nearest_neighbours_need_no_sort
  given   d: f32[40, 500]
  jax     jnp.argsort(d, 1)[:, 1:4]
  uses    slice_of_argsort
  gives   argsort(d, 1, 1, 4, 'i32')

case greatest_values_need_no_sort
  given   d: f32[40, 500]
  jax     jnp.sort(d, 1)[:20, -3:]
  uses    slice_of_sort
  has     1, 497, 500)

case sort_that_is_needed_whole_runs_once
  given   d: f32[40, 500]
  jax     jnp.sort(d, 1)[:, :1] + jnp.sort(d, 1)
  never   slice_of_sort

case most_of_a_large_map
  given   x: f32[600]
  jax     jnp.exp(x[:, None] - x)[:, 1:].sum(1)
  uses    slice_through
  lacks   f32[600, 600]
