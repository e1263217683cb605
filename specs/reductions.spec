# Positions of extremes.

case argmax
  given   m: f32[16, 32]
  jax     m.argmax(1)
  fires   argmax_in_two_passes

case argmin
  given   m: f32[16, 32]
  jax     m.argmin(0)
  fires   argmin_in_two_passes
