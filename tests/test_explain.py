import itertools
import json
import re
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import pytest

import eggjit
from eggjit.explanation import content, drawing
from eggjit.explanation.units import amount, duration


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def attention(q, k, v, w):
    return jax.nn.softmax(q @ k.T) @ v @ w


@pytest.fixture(scope="module")
def explained():
    return eggjit.explain(attention, target="cpu", kernels="always")(*[f32(256, 32)] * 3, f32(32, 2))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_text_and_the_page_show_the_same_things(explained):
    report, kernel = explained.report, explained.report.kernels[0]
    expected = [
        *str(explained.before).splitlines(),
        *str(explained.after).splitlines(),
        *report.rules_used,
        *report.rules_fired,
        *(step.name for step in report.passes),
        *(" -> ".join(move) for move in kernel.moves[:1]),
        *("estimated", duration(report.before.seconds), amount(report.after.traffic, "B"), "256 terms over"),
    ]
    assert report.rules_used and repr(explained) == str(explained)
    for text in str(explained), Page(explained.html()).text, Page(explained._repr_html_()).text:
        assert [part for part in expected if part not in text] == []


def test_data_and_egglog(explained):
    from egglog import bindings

    assert eggjit.parse(json.loads(json.dumps(explained.to_dict()))["after"]) == explained.after
    assert "; double_negation" in explained.egglog() and "; log_of_exp" not in explained.egglog()
    engine = bindings.EGraph()
    engine.run_program(*engine.parse_program(explained.egglog()))


def test_each_node_is_drawn_under_its_own_name(explained):
    for program in explained.before, explained.after:
        listed = dict(re.findall(r"(?s)def (\w+)(.*?)return", str(program)))
        for name, svg in drawing.drawings(program, explained.target):
            ops = re.findall(r"(v\d+): .* = (\w+)\(", listed.pop(name))
            assert re.findall(r'<text y="14">(v\d+) (\w+)', svg) == ops
        assert not listed


def test_boxes_do_not_overlap_and_every_line_goes_down_one_layer():
    program = eggjit.trace(jax.grad(lambda *xs: attention(*xs).sum(), (0, 1, 2)))(*[f32(8, 8)] * 4)
    graph, layers = drawing.layered(program)
    widths = {k: 40 + 9 * k for k in range(len(program.nodes))}
    x, level = drawing.centres(graph, layers, widths), {k: n for n, layer in enumerate(layers) for k in layer}
    assert all(level[user] == level[source] + 1 for source, user in graph.edges)
    for a, b in (pair for layer in layers for pair in itertools.pairwise(layer)):
        assert 0 < x[a] + widths.get(a, 0) / 2 < x[b] - widths.get(b, 0) / 2


def test_users_text_stays_text_and_the_page_needs_nothing_else(tmp_path):
    markup = "<img src=x>"
    rules = tmp_path / "<b>.rules"
    rules.write_text(f"rule r (exact): sin(x) => x if dtype(x) != '{markup}\x1b'")
    program = eggjit.parse(f"def main(x: f32[3]):\n    return move(sin(x), '{markup}')")
    found = eggjit.explain(program, rules=[rules], why="r")()
    page = Page(found.html(title=markup))
    assert page.text.count(markup) >= 5 and "<b>.rules" in page.text and "\x1b" not in str(found)
    assert not {tag for tag, _ in page.tags} & {"img", "b", "script", "link"}
    assert not any({"src", "href"} & attrs.keys() for _, attrs in page.tags) and "url(" not in found.html()


def test_large_and_empty_programs():
    def long(x):
        for k in range(drawing.MAX_NODES):
            x = jnp.sin(x) * (k + 2)
        return x

    found = eggjit.explain(long, kernels="never")(f32(4))
    assert "more lines" in str(found) and str(found).count("\n") < 3 * content.MAX_LINES
    assert "not drawn" in found.html()
    assert "return ()" in eggjit.explain(lambda: None)().html()


def test_a_jitted_function_is_explained_as_written():
    found = eggjit.explain(eggjit.jit(lambda a, v: a @ a @ v))(f32(256, 256), v=f32(256))
    assert found.why("split_product").cause == "used" and "too small" not in str(found)
    assert "as `jax.jit` does" in str(eggjit.explain(jnp.matmul)(f32(256, 256), f32(256, 256)))


WHY = [
    ("used", "once", "rule r (exact): sin(x) => x"),
    ("used", "once", "rule r (exact): tanh(x) => x"),
    ("disabled", "`disable`", "rule r (exact): sin(x) => x\ndisable r"),
    ("class", "`fast`", "rule r (fast): sin(x) => x"),
    ("no match", "form `cos(x)`.", "rule r (exact): sin(y := cos(x)) => x"),
    ("no match", "`exp(sin(x))`, though the e-graph has `sin(x)`", "rule r (exact): -exp(sin(x)) => x"),
    ("no match", "same operands", "rule r (exact): sin(x), exp(x) => x, x"),
    ("replaced", "by sum_is_einsum", "stage explore\nrule r (exact): reduce_sum(x, _) => 0"),
    (
        "stage",
        ": simplify",
        "stage order\nrule a (exact): exp(x) => cos(x)\nstage simplify\nrule r (exact): cos(x) => x",
    ),
    ("guard", "`rank(x) == 3` failed", "rule r (exact): sin(x) => x if is_float(x) and rank(x) == 3 and is_int(x)"),
    ("ill-typed", "right side is f32[64, 32]", "rule r (exact): sin(x) => x.T"),
    ("nothing new", "known to be equal", "rule r (exact): sin(x) => sin(x)"),
    ("cost", "At a value of f32[32, 64]", "rule r (exact): sin(x) => sin(sqrt(x)) if not made_by(x, 'sqrt')"),
    ("applies", "for 1 of", "fact r: sin(x) => bounds(-1, 1)"),
    ("guard", "`is_int(x)` failed", "place r (registers -> registers): sin(x) if is_int(x)"),
    ("no match", "`cos(x)`", "fact r: cos(x) => bounds(-1, 1)"),
]


@pytest.mark.parametrize(("cause", "words", "text"), WHY)
def test_why(cause, words, text, tmp_path):
    (tmp_path / "own.rules").write_text(text)
    function = lambda x: (jnp.sin(jnp.exp(x)).sum(0), jax.lax.map(jnp.tanh, x))
    found = eggjit.explain(function, rules=[tmp_path / "own.rules"], why=["r"], kernels="never")(f32(32, 64))
    (verdict,) = found.verdicts
    assert verdict.cause == cause and words in verdict.detail and "own.rules:" in verdict.place
    assert f"Why r: {cause}" in str(found)


def test_units():
    assert [duration(x) for x in (0, 2e-10, 9.996e-4, 12.5)] == ["0 s", "0.2 ns", "1 ms", "12.5 s"]
    assert [amount(x, "B") for x in (0, 999, 1.5e6)] == ["0 B", "999 B", "1.5 MB"]


def test_a_jitted_function_is_explained_with_its_own_options_and_static_arguments():
    fast = eggjit.jit(lambda x, n: {"y": jnp.log(jnp.exp(x))[:n]}, numerics="fast", static_argnames="n")
    found = eggjit.explain(fast)(f32(8), n=3)
    assert "log_of_exp" in found.report.rules_used
    assert found.after(jnp.arange(8.0))["y"].tolist() == [0, 1, 2]
    assert "log_of_exp" not in eggjit.explain(fast, numerics="stable")(f32(8), 3).report.rules_used
