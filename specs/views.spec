# Transposes, broadcasts and reshapes.

case view_of_constant
  given   m: f32[16, 32]
  ir      add(m, view(full(2.0, (32,), 'f32'), (1,), (16, 32)))
  fires   view_of_constant, constant_is_view
  lacks   f32[32]

case view_of_view
  given   m: f32[16, 32]
  jax     m.T.T
  uses    view_of_view
  gives   m

case reshape_of_constant
  jax     jnp.ones(12).reshape(3, 4)
  uses    reshape_of_constant
  gives   full(1.0, (3, 4), 'f32')

case reshape_of_reshape
  given   m: f32[16, 32]
  jax     m.reshape(8, 64).reshape(16, 32)
  uses    reshape_of_reshape
  gives   m

case reshape_is_view
  given   m: f32[16, 1, 32]
  ir      view(reshape(m, (16, 32)), (0, 2), (16, 1, 32))
  uses    reshape_is_view
  gives   m

case map_of_view
  given   x: f32[64]
  jax     jnp.exp(jnp.broadcast_to(x, (64, 64)))
  uses    map_of_view
  has     f32[64] = exp(

case map_of_two_views
  given   x: f32[64], y: f32[64]
  jax     jnp.broadcast_to(x, (64, 64)) / jnp.broadcast_to(y, (64, 64))
  uses    map_of_two_views
  has     f32[64] = div(

case select_of_views
  given   p: bool[64], x: f32[64], y: f32[64]
  jax     lax.select(*[jnp.broadcast_to(z, (64, 64)) for z in (p, x, y)])
  uses    select_of_views
  has     f32[64] = select(

case transpose_of_symmetric
  given   m: i32[16, 16]
  jax     (m + m.T).T
  fires   transpose_of_symmetric

case other_transposes_stay
  given   m: i32[16, 16]
  jax     (m - m.T).T
  never   transpose_of_symmetric

case reshape_through_map
  given   m: f32[512, 256]
  jax     jnp.exp(m).reshape(512, 32, 8).max(2)
  fires   reshape_through_map

case reshape_of_view
  given   m: f32[16, 32]
  jax     jnp.broadcast_to(m, (8, 16, 32)).reshape(8, 512)
  fires   reshape_of_view

case reshape_through_einsum
  given   a: f32[512, 8], b: f32[8, 256]
  jax     (a @ b).reshape(512, 32, 8)
  fires   reshape_through_einsum

case fold_of_reshape
  given   x: f32[600]
  jax     jnp.sin(x[:, None] - x).ravel().max()
  uses    fold_of_reshape
  lacks   f32[600, 600]
