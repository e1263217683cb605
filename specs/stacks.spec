# Stacks, and the grids and windows that are made of them.

case window_of_shifts_is_one_loop
  given   x: f32[140, 140]
  jax     jnp.exp(x - jnp.stack([jnp.roll(x, k, 0) for k in range(9)]) * x).sum(0)
  uses    map_of_stack, map_beside_stack, sum_of_layers
  lacks   f32[9, 140, 140]

case each_layer_is_summed_by_itself
  given   x: f32[300, 300], y: f32[300, 300]
  jax     jnp.tanh(jnp.stack([x, y], -1)).sum(0)
  fires   sum_of_each_layer

case narrow_layers_are_summed_wide
  given   x: bf16[300, 300], y: bf16[300, 300]
  ir      einsum(concatenate(view(x, (1, 2), (1, 300, 300)), view(y, (1, 2), (1, 300, 300)), 0), 'abc->bc')
  never   sum_of_layers

case gaussians_on_a_stacked_grid
  given   t: f32[48], centres: f32[60, 2], w: f32[60]
  jax     jnp.exp(-((jnp.stack(jnp.meshgrid(t, t), -1)[:, :, None] - centres) ** 2).sum(-1)) @ w
  uses    view_of_stack, separate_exp
  lacks   f32[48, 48, 60]

case gaussians_with_a_negative_scale
  given   x: f32[48, 60], y: f32[48, 60]
  jax     jnp.exp(-0.5 * (x[:, None] ** 2 + y**2)).sum(-1)
  uses    separate_scaled_exp
  lacks   f32[48, 48, 60]

case gaussians_with_a_width
  given   x: f32[48, 60], y: f32[48, 60]
  jax     jnp.exp(-(x[:, None] ** 2 + y**2) / 0.18).sum(-1)
  uses    separate_scaled_decay
  lacks   f32[48, 48, 60]

# A width of 0 would turn a term of 0 into NaN.
case an_unknown_width_stays_outside
  given   x: f32[48, 60], y: f32[48, 60], width: f32[60]
  jax     jnp.exp(-(x[:, None] ** 2 + y**2) / width**2).sum(-1)
  never   separate_scaled_decay

# One factor could overflow where the other makes up for it.
case terms_of_either_sign_stay_together
  given   x: f32[48, 60], y: f32[48, 60]
  jax     jnp.exp(-(x[:, None] + y)).sum(-1)
  never   separate_exp
