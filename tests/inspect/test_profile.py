"""Profiles, and the page that `explain` writes."""

import inspect
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from torch import nn

import fuseline
from support import ROOT, assert_same, command, sample

EXAMPLE = ROOT / "examples/attention_block.ir"

pytestmark = pytest.mark.filterwarnings("ignore:Fuseline runs these")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 96, bias=False))

    def forward(self, x, *, power=1):
        return self.layers(x).softmax(-1) ** power


class Recorder(nn.Module):
    """It has room for two calls, writes its inputs and draws random numbers."""

    def __init__(self, falls_back):
        super().__init__()
        self.falls_back = falls_back
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("rows", torch.zeros(2, 4))

    def forward(self, x, y):
        x.add_(1)
        self.rows.index_copy_(0, self.position, y[None])
        self.position += 1
        noise = torch.poisson(y.abs()) if self.falls_back else torch.rand_like(y)
        return self.rows * 2, noise


def with_a_fallback(x):
    return torch.linalg.pinv((x @ x).tanh()).matrix_exp().exp()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [value for key, value in self.attributes if key == name]


def frames(html):
    """The operators in each kernel's frame."""
    sections = re.findall(r"<section id=k\d+.*?</section>", html, re.DOTALL)
    return [re.findall(r"<b>(\w+::\w+)</b>", section) for section in sections]


def kinds(kernel):
    return [operator.kind for operator in kernel.operators]


def test_a_kernel_knows_its_operators_and_its_work():
    program, x = fuseline.compile(Network().eval()), sample(32, 64)
    profile = program.profile(x, power=2)
    product, rest = profile.kernels
    assert program.stats.kernels == 2

    assert (product.schedule, kinds(product)) == ("matmul", ["aten::linear"])
    assert product.operators[0].scope == "layers.0"
    assert kinds(rest) == ["aten::softmax", "aten::pow"]
    line = inspect.getsourcelines(Network.forward)[1] + 1
    assert {operator.source for operator in rest.operators} == {f"{__file__}:{line}"}
    assert {operator.result for operator in rest.operators} <= {
        node.outputs[0].name for node in program.graph.nodes
    }

    assert product.operations == 2 * 32 * 64 * 96
    assert rest.bytes == 2 * 32 * 96 * 4
    assert profile.seconds == pytest.approx(product.seconds + rest.seconds)
    assert product.gflops == pytest.approx(product.operations / product.seconds / 1e9)
    assert rest.gigabytes_per_second == pytest.approx(rest.bytes / rest.seconds / 1e9)
    assert re.search(r" 0 .* matmul +linear +\(layers\.0\)\n", str(profile))


def test_time_goes_to_the_kernel_that_takes_it():
    graph = fuseline.parse("""
        graph(%large, %small):
          %a = aten::mm(%small, %small)
          %b = aten::mm(%large, %large)
          %c = aten::sum(%small)
          return (%a, %b, %c)""")
    profile = fuseline.compile(graph).profile(np.ones((300, 300)), small=np.ones((4, 4)))
    slowest = max(profile.kernels, key=lambda kernel: kernel.seconds)
    assert [(op.result, op.source) for op in slowest.operators] == [("b", "line 4")]


def test_work_follows_sizes_that_are_open():
    graph = fuseline.parse("graph(%x : Float(n, 8)): %y = aten::neg(%x) return (%y)")
    program = fuseline.compile(graph)
    assert [program.profile(sample(n, 8)).kernels[0].bytes for n in (3, 50)] == [192, 3200]
    assert program.stats.compilations == 1


@pytest.mark.parametrize("falls_back", [False, True])
def test_nothing_is_disturbed(falls_back):
    def two_calls(between):
        torch.manual_seed(0)
        program, memory = fuseline.compile(Recorder(falls_back)), sample(6)
        arguments = memory[:4], memory[2:]
        program(*arguments)
        between(program, arguments)
        assert bool(program.fallbacks) == falls_back
        return program(*arguments), memory, memory._version

    def inspect_it(program, arguments):
        assert program.profile(*arguments).kernels and program.explain(*arguments)

    *got, version = two_calls(inspect_it)
    *want, expected_version = two_calls(lambda program, arguments: None)
    assert_same(got, want)
    assert version == expected_version


def test_a_failing_call_fails_its_profile():
    with pytest.raises(fuseline.ExecutionError, match=r"^aten::index\(.*index 7"):
        fuseline.compile(lambda x, i: x[i]).profile(sample(3), torch.tensor([7]))


def test_a_call_without_kernels():
    report = fuseline.compile(lambda x: x.t()).explain(sample(2, 3))
    assert "runs no kernel" in report and "aten::t" in report


def test_fallbacks_stand_between_the_kernels():
    program, x = fuseline.compile(with_a_fallback), sample(16, 16)
    lacking = [["aten::linalg_pinv"], ["aten::matrix_exp"]]
    groups = [["aten::matmul", "aten::tanh"], *lacking, ["aten::exp"]]
    kernels = program.profile(x.numpy()).kernels
    assert [kinds(kernel) for kernel in kernels] == groups
    assert [kernel.schedule == "pytorch" for kernel in kernels] == [False, True, True, False]
    assert all(kernel.seconds > 0 for kernel in kernels)

    report = program.explain(x)
    assert frames(report) == groups
    assert "Region 2 of 2" in report


def test_the_page_shows_groups_and_passes(tmp_path):
    module = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()).eval()
    report = fuseline.compile(module).explain(sample(1, 8, 9, 9))
    assert any({"aten::conv2d", "aten::relu"} <= set(frame) for frame in frames(report))
    changed = re.findall(r"<summary><b>(\w+)</b>", report)
    assert {"bind_inputs", "fold_constants", "decompose", "fold_norms"} <= set(changed)
    assert changed[-6:] == ["fuse", "group", "schedule", "pack", "plan_memory", "generate"]
    assert "<div><b>move_across_cat</b><span class=effect><i>no change" in report

    report.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == report
    assert Page(report._repr_html_()).values("srcdoc") == [report]


def test_the_command_explains_in_one_file(tmp_path):
    command("explain", EXAMPLE, "-o", tmp_path / "report.html", "--seconds", 0.01)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = Page(html)
    assert set(page.values("href")) == {"#" + name for name in page.values("id")}
    assert not page.values("src") and "url(" not in html and not {"script", "link"} & page.tags

    # A diff has the lines that changed, and no others.
    merged = re.search(r"<b>cse</b>.*?<pre>(.*?)</pre>", html, re.DOTALL)[1]
    assert "<del>-  %normal_again" in merged and merged.count("<del>") < 6
    assert "--output" in command("explain", EXAMPLE, status=2)


def test_a_users_text_is_escaped(tmp_path):
    text = "\"'><script>alert(1)<script>&amp;"
    path = tmp_path / "<img src=x>.ir"
    path.write_text(
        f"graph(%x : Float(4)):\n %y = aten::exp(%x), scope: {text} # {text}\n return (%y)"
    )
    command("explain", path, "-o", tmp_path / "report.html", "--seconds", 0.01)
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "img"} & page.tags
    assert text in page.text and path.name in page.text
    assert f"{text} {text}" in page.values("title")


def test_a_thousand_nodes_make_a_small_page():
    lines = [f"%v{n + 1} = aten::{('mm', 'add')[n % 2]}(%v{n}, %v0)" for n in range(1000)]
    graph = fuseline.parse("graph(%v0):\n" + "\n".join(lines) + "\nreturn (%v1000)")
    report = fuseline.compile(graph).explain(np.zeros((4, 4), np.float32))
    assert frames(report) == [["aten::mm", "aten::add"]] * 500
    assert len(report) < 1_500_000


def test_bench_profiles_on_request():
    output = command("bench", EXAMPLE, "--seconds", 0.01, "--profile")
    count = int(re.search(r"(\d+) kernels", output)[1])
    assert re.findall(r"^ +(\d+) +[\d.]+ [um]s", output, re.MULTILINE) == [*map(str, range(count))]
    assert "GFLOP/s" in output and re.search(r"linear.*gelu.*\(line \d+\)", output)
    assert "GFLOP/s" not in command("bench", EXAMPLE, "--seconds", 0.01)
