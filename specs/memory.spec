# Memory spaces on ascend910b. The numbered cases are those of PyPTO's tests of its own inference. The line over each
# says how the two compare. `load@Mat` and a hand-written move are pins here. A plain load is left to the optimizer.

# Matches.
case c01_load_and_store
  given   a: f32[16, 64]
  jax     pin(a, "Vec")
  with    target=ascend910b
  units   vector
  only    DDR -> Vec, Vec -> DDR

# Matches. The fill is not zero, so that the sum stays.
case c02_fill_and_add
  given   a: f32[16, 64]
  jax     jnp.ones_like(a) + a
  with    target=ascend910b
  units   vector
  only    DDR -> Vec, Vec -> DDR
  needs   vector_maps

# Refused: PyPTO emits Mat -> Vec, which the chip does not have.
case c03_store_from_mat
  given   a: f32[16, 64]
  jax     pin(a, "Mat")
  with    target=ascend910b
  refused no moves lead from Mat to DDR

# Cheaper: PyPTO loads into Vec, which makes a mixed kernel and needs Vec -> Left.
case c04_product_of_plain_loads
  given   a: f32[16, 64], b: f32[64, 32]
  jax     a @ b
  with    target=ascend910b
  units   cube
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, Acc -> DDR
  needs   cube_products

# Matches.
case c05_product_from_mat
  given   a: f32[16, 64], b: f32[64, 32]
  jax     pin(a, "Mat") @ pin(b, "Mat")
  with    target=ascend910b
  units   cube
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, Acc -> DDR

# Matches: nothing is added.
case c06_moves_by_hand
  given   a: f32[16, 64], b: f32[64, 32]
  ir      einsum(pin(pin(a, "Mat"), "Left"), pin(pin(b, "Mat"), "Right"), "ab,bc->ac")
  with    target=ascend910b
  units   cube
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, Acc -> DDR

# Matches: one transfer serves both operands. The 910B has no Acc -> Vec, so it goes by way of DDR.
case c07_sum_of_a_product_with_itself
  given   a: f32[16, 64], b: f32[64, 32]
  jax     (lambda c: c + c)(pin(a, "Left") @ pin(b, "Right"))
  with    target=ascend910b numerics=exact
  units   mixed
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, Acc -> DDR, DDR -> Vec, Vec -> DDR

# Matches: `a` moves once, so three moves leave Mat.
case c08_shared_left_operand
  given   a: f32[16, 64], b: f32[64, 32], c: f32[64, 32]
  jax     pin(a, "Mat") @ pin(b, "Mat"), pin(a, "Mat") @ pin(c, "Mat")
  with    target=ascend910b
  units   cube
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, DDR -> Mat, Mat -> Right, Acc -> DDR, Acc -> DDR

# Refused: PyPTO emits Left -> Vec, and nothing leaves Left.
case c09_store_from_left
  given   a: f32[16, 64]
  jax     pin(pin(a, "Mat"), "Left")
  with    target=ascend910b
  refused no moves lead from Left to DDR

# Matches: views stay in their operand's space.
case c10_views_in_vec
  given   a: f32[16, 64]
  jax     pin(pin(a, "Vec").reshape(32, 32)[:8], "Vec")
  with    target=ascend910b
  units   vector
  only    DDR -> Vec, Vec -> DDR
  needs   tile_reshapes, tile_slices

# Cheaper: with no pin, the result is only a window of DDR.
case c10_views_alone
  given   a: f32[16, 64]
  jax     a.reshape(32, 32)[:8]
  with    target=ascend910b
  kernels 0

# Refused: the views are in Mat as in PyPTO, but its Mat -> Vec does not exist.
case c11_store_of_views_in_mat
  given   a: f32[16, 64]
  jax     pin(a, "Mat")[:8].reshape(16, 32)
  with    target=ascend910b
  refused from `reshape` cannot reach an output

# Refused: the write needs the tile back from Mat, by the same missing move.
case c12_write_into_mat
  given   a: f32[16, 64]
  jax     pin(a, "Mat").at[0, 0].set(1.0)
  with    target=ascend910b
  refused no moves lead from Mat to DDR

# Matches. An alias is the same value, so it needs no rule.
case c13_aliases_in_mat
  given   a: f32[16, 64], b: f32[64, 32]
  jax     jnp.copy(jnp.copy(pin(a, "Mat"))) @ pin(b, "Mat")
  with    target=ascend910b
  units   cube
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, Acc -> DDR

# Matches: each slice is loaded straight into Mat, and the result is stored into its window.
case c14_slice_alias_product
  given   a: f32[64, 128], b: f32[128, 64], out: f32[48, 32]
  jax     jnp.concatenate([jnp.copy(a[:16]) @ jnp.copy(b[:, :32]), out])
  with    target=ascend910b
  units   cube
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, Acc -> DDR
  has     f32[16, 128] = move(
  has     f32[128, 32] = move(

# Matches.
case c15_slice_times_a_whole_array
  given   a: f32[64, 128], b: f32[128, 64]
  jax     jnp.copy(jnp.copy(a[16:32])) @ b
  with    target=ascend910b
  units   cube
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, Acc -> DDR
  has     f32[16, 128] = move(

# Matches: the zeros are made in Acc, and the carry stays there.
case c16_accumulating_loop
  given   a: f32[16, 64], b: f32[64, 32]
  jax     lax.fori_loop(0, 4, lambda _, total: total + a @ b, jnp.zeros((16, 32)))
  with    target=ascend910b
  units   cube
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, Acc -> DDR
  needs   cube_totals, tile_fills

# Cheaper, as case 4 is.
case c17_product_of_a_slice
  given   a: f32[64, 64], b: f32[64, 32]
  jax     a[:16] @ b
  with    target=ascend910b
  units   cube
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, Acc -> DDR

# Matches: the result of the branches is in Acc, and leaves it once, by way of DDR as in case 7.
case c18_both_branches_in_acc
  given   p: i32, a: f32[16, 64], b: f32[64, 32], c: f32[64, 32]
  jax     lax.switch(p, [lambda: pin(a @ b, "Acc"), lambda: pin(a @ c, "Acc")]).astype("float16")
  with    target=ascend910b
  units   mixed
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, DDR -> Mat, Mat -> Right,
          Acc -> DDR, DDR -> Vec, Vec -> DDR

# Legal, where PyPTO leaves the result without a space: each branch stores its own.
case c19_branches_in_acc_and_vec
  given   p: i32, a: f32[16, 64], b: f32[64, 32], c: f32[16, 32]
  jax     lax.switch(p, [lambda: pin(a @ b, "Acc"), lambda: pin(jnp.exp(c), "Vec")])
  with    target=ascend910b
  units   mixed
  only    DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, Acc -> DDR, DDR -> Vec, Vec -> DDR

# Refused: PyPTO relabels the branches' result as Acc with no move, and no move could take it there.
case c20_total_that_starts_in_mat
  given   p: i32, a: f32[16, 64], b: f32[64, 32], c: f32[16, 32], d: f32[16, 32]
  jax     lax.fori_loop(0, 4, lambda _, total: total + a @ b, lax.switch(p, [lambda: pin(c, "Mat"), lambda: pin(d, "Mat")]))
  with    target=ascend910b
  refused no moves lead from

# The other rules of ascend910b.

case a_pin_is_kept_though_it_costs_more
  given   a: f32[16, 64], b: f32[64, 32]
  jax     pin(a, "Vec") @ b
  with    target=ascend910b
  units   mixed
  only    DDR -> Vec, Vec -> DDR, DDR -> Mat, Mat -> Left, DDR -> Mat, Mat -> Right, Acc -> DDR

case a_product_feeds_a_product_on_the_chip
  given   a: f32[16, 64], b: f32[64, 32], c: f32[32, 32]
  jax     a @ b @ c
  with    target=ascend910b
  units   cube
  moves   Acc -> Mat

case narrow_operands_need_no_vector_unit
  given   a: bf16[16, 64], b: bf16[64, 32]
  jax     jnp.dot(a, b, preferred_element_type="float32")
  with    target=ascend910b
  units   cube
  needs   cube_widenings

case a_loop_reads_a_matrix_at_a_time
  given   a: f32[4, 16, 64], b: f32[64, 32]
  jax     lax.fori_loop(0, 4, lambda i, total: total + a[i] @ b, jnp.zeros((16, 32)))
  with    target=ascend910b
  units   cube
  lacks   scan(
  needs   tile_rows, scalar_maps, scalar_fills

case a_loop_reads_a_window_at_a_time
  given   a: f32[64, 64], b: f32[64, 32]
  jax     lax.fori_loop(0, 4, lambda i, z: z + lax.dynamic_slice_in_dim(a, 16 * i, 16) @ b, jnp.zeros((16, 32)))
  with    target=ascend910b
  units   cube
  needs   tile_windows

case positions
  given   a: f32[16, 64]
  jax     a.argmax(1)
  with    target=ascend910b
  units   vector
  needs   vector_positions

case layouts_inside_a_kernel
  given   a: f32[16, 64]
  jax     jnp.exp(jnp.concatenate([jnp.pad(jnp.exp(a), 1).T, jnp.ones((2, 18))]))
  with    target=ascend910b numerics=exact
  units   vector
  only    DDR -> Vec, Vec -> DDR
  needs   tile_views, tile_joins, tile_margins

case vector_work
  given   a: f32[16, 64], i: i32[16]
  ir      einsum(reduce_max(select(one_hot(add(i, iota(16, "i32")), 64), gather(a, i, "0a,b->ba"), a), (1,)), "a->")
  with    target=ascend910b
  units   vector
  lacks   iota(
  lacks   einsum(
  lacks   gather(
  needs   vector_counts, vector_deltas, vector_gathers, vector_folds, vector_sums

case an_unknown_op_parts_two_kernels
  given   a: f32[16, 64], b: f32[64, 32]
  jax     jnp.exp(jnp.sort(a @ b))
  with    target=ascend910b
  units   cube, vector

# Pins on the other targets.

case a_pin_makes_a_kernel
  given   x: f32[64, 64]
  jax     pin(jnp.exp(x), "cache").sum(1)
  kernels 1
  moves   registers -> cache, cache -> registers

case a_pin_in_main_memory_ends_a_kernel
  given   x: f32[1024], y: f32[1024]
  jax     pin(abs(x[:, None] - y), "main").min(1)
  with    kernels=always
  kernels 2

case a_pin_that_no_kernel_can_hold
  given   x: f32[64, 64]
  jax     pin(jnp.exp(x), "accumulator").sum(1)
  refused no kernel can hold the f32[64, 64] pinned in accumulator

case a_pin_of_another_target
  given   x: f32[64, 64]
  jax     pin(x, "Mat") + 1
  refused no space of `cpu`
