"""Rules that look right and are not. `eggjit check` must catch each one."""

import pytest

from eggjit.check import check_rules
from eggjit.check.oracle import compare

WRONG = """
rule zero_product (exact):        x * 0 => 0
rule zero_product_stably (stable): x * 0 => 0
rule zero_sum (exact):            x + 0 => x  if is_float(x)
rule zero_sum_anywhere (exact):   x + 0 => x
rule negate_by_subtracting (exact): 0 - x => -x
rule swap_difference (exact):     -(x - y) => y - x
rule self_difference (stable):    x - x => 0
rule self_quotient (stable):      x / x => 1  if is_float(x)
rule self_equality (exact):       x == x => True
rule not_less (exact):            ~(x < y) => x >= y
rule select_as_maximum (exact):   select(x > y, x, y) => maximum(x, y)
rule by_reciprocal (exact):       x / y => x * (1 / y)  if is_float(x)
rule by_a_tenth (exact):          x / 10 => x * 0.1  if is_float(x)
rule root_of_square (exact):      sqrt(square(x)) => abs(x)
rule abs_by_root (stable):        abs(x) => sqrt(square(x))  if is_float(x)
rule half_power (exact):          pow(x, 0.5) => sqrt(x)
rule regroup_sum (stable):        (x + y) + z => x + (y + z)
rule regroup_product (exact):     (x * y) * z => x * (y * z)
rule distribute (stable):         (x - y) * z => x * z - y * z
rule difference_of_squares (stable): (x - y) * (x + y) => square(x) - square(y)
rule open_square (stable):        square(x - y) => square(x) - 2 * x * y + square(y)
rule cancel_log (stable):         log(exp(x)) => x
rule split_exp (stable):          exp(x - y) => exp(x) / exp(y)
rule naive_log1p (stable):        log1p(x) => log(1 + x)
rule naive_expm1 (stable):        expm1(x) => exp(x) - 1
rule naive_logistic (stable):     logistic(x) => exp(x) / (1 + exp(x))
rule in_half_precision (stable):  x * y => convert(convert(x, "bf16") * convert(y, "bf16"), "f32")  if dtype(x) == "f32"
rule skip_conversion (exact):     convert(convert(x, _), d) => convert(x, d)
rule mask_by_product (stable):    select(m, x, 0) => convert(m, dtype(x)) * x
rule halve_by_shift (exact):      x / 2 => shift_right_arithmetic(x, 1)  if is_int(x)
rule successor_is_greater (stable): x + 1 > x => True  if is_int(x)
rule double_then_halve (stable):  (x * 2) / 2 => x  if is_int(x)
rule drop_absolute (exact):       abs(x) => x  if is_float(x) and is_nonnegative(x)
rule off_by_one (exact):          x < y => True  if is_int(x) and high(x) <= low(y)
rule commute_matmul (fast):       a @ b => b @ a
rule transpose_product (stable):  (a @ b).T => a.T @ b.T
rule regroup_matmul (exact):      (a @ b) @ c => a @ (b @ c)  if rank(b) == 2
rule regroup_in_float16 (stable): (a @ b) @ c => einsum(a, einsum(b, c, "ab,bc->ac"), "ab,bc->ac")
rule distribute_matmul (stable):  (a - b) @ c => a @ c - b @ c
rule factor_wrong_side (fast):    a @ b + c @ a => a @ (b + c)
rule wrong_axis (stable):         reduce_sum(x.T, (0,)) => reduce_sum(x, (0,))  if rank(x) == 2
rule transpose_as_reshape (exact): x.T => reshape(x, (shape(x)[1], shape(x)[0]))  if rank(x) == 2
rule maximum_of_negation (exact): reduce_max(-x, axes) => -reduce_max(x, axes)
rule negate_unsigned (exact):     reduce_max(-x, axes) => -reduce_min(x, axes)
rule sum_of_maxima (fast):        reduce_max(x + y, axes) => reduce_max(x, axes) + reduce_max(y, axes)
rule position_of_exp (exact):     argmax(exp(x), axis, d) => argmax(x, axis, d)
rule scale_empty_maximum (exact): reduce_max(maximum(x, 0), axes) => maximum(reduce_max(x, axes), 0)
rule fold_through_map (fast):     fold(map(x), axes) => map(fold(x, axes))
rule pad_through_map (exact):     map(pad(x, 0, m)) => pad(map(x), 0, m)
rule gather_is_index (exact):     gather(iota(_, d), i, _) => convert(i, d)  if rank(i) == 1
rule negate_every_factor (fast):  einsum(-x, *rest, s) => -einsum(x, *[-y for y in rest], s)
rule square_any_einsum (fast):    square(einsum(*xs, s)) => einsum(*[square(x) for x in xs], s)
rule ignore_output_order (exact): einsum(x, y, s), (z := einsum(x, y, t)) => z
rule solve_transposed (fast):     triangular_solve(a, b, lower, t, u) => triangular_solve(a.T, b, lower, not t, u)
rule log_of_product (fast):       log(x * y) => log(x) + log(y)
rule root_undoes_square (fast):   sqrt(square(x)) => x
rule only_when_large (exact):     x - y => y - x  if size(x) > 1000
rule wrong_one_way (stable):      x * z - y * z <=> (x - y) * z
fact square_of_integer:           square(x) => bounds(0, 100)
fact tanh_is_positive:            tanh(x) => bounds(0, 1)
fact crossed_difference:          x - y => bounds(low(x) - low(y), high(x) - high(y))  if is_int(x)
fact product_is_symmetric:        a @ b => symmetric()  if is_symmetric(a) and is_symmetric(b)
fact transpose_stays_lower:       x.T => lower_triangular()  if is_lower_triangular(x)
""".strip().splitlines()


@pytest.mark.parametrize("text", WRONG, ids=lambda text: text.split()[1].rstrip(":"))
def test_it_is_caught(text, tmp_path):
    (tmp_path / "wrong.rules").write_text(text)
    (verdict,) = check_rules(tmp_path / "wrong.rules", proofs=False)
    assert verdict.status == "failed" and verdict.counterexample, verdict.detail
    instance, args, _ = verdict.counterexample
    assert verdict.claim == "fact" or compare(*instance, args, verdict.claim)
