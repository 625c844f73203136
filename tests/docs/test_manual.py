"""The manual is true: its snippets run, and its generated parts are current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from run_page import snippets_of

import fuseline
import manual
import results
from support import COMMAND, ROOT

PAGES = [page for page in manual.pages() if {"python", "sh"} & {*dict(snippets_of(page))}]
CPP = [text for page in manual.pages() for kind, text in snippets_of(page) if kind == "cpp"]

# A snippet of C++ is a whole program, a quotation of the source, or statements that follow these.
STATEMENTS = """
void snippet{number}() {{
  fuseline::Graph graph = fuseline::load("model.ir");
  const std::vector<fuseline::Datum> arguments{{fuseline::Tensor::empty(kFloat32, {{3}})}};
  std::fill_n(static_cast<float*>(arguments[0].as<fuseline::Tensor>().data()), 3, 1);
  const fuseline::Program program = fuseline::compile(graph, arguments);
  {text}
}}
"""
PREAMBLE = """
#include <fuseline/fuseline.h>
using enum fuseline::DType;

// It is a faulty pass, so that the minifier has something to find.
bool rewrite(fuseline::Graph& graph) {
  for (fuseline::Node* node : graph.nodes()) {
    if (node->kind == "aten::sin") return node->kind = "aten::cos", true;
  }
  return false;
}
"""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_snippets_of_a_page_run(page, tmp_path):
    if "torch.jit" in page.read_text() and not hasattr(torch.jit, "script"):
        pytest.skip("needs TorchScript")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    folders = [Path(COMMAND).parent, Path(sys.executable).parent, os.environ["PATH"]]
    variables = {"PATH": os.pathsep.join(map(str, folders)), "PYTHONPATH": str(ROOT / "python")}
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("run_page.py"), page],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr


def test_quoted_source_is_in_its_file():
    quotations = [text.split("\n", 1) for text in CPP if text.startswith("// src/")]
    assert quotations
    for first_line, text in quotations:
        assert text in (ROOT / first_line.removeprefix("// ")).read_text(), first_line


def test_the_snippets_of_cpp_run(tmp_path):
    (program,) = [text for text in CPP if "int main()" in text]
    others = [text for text in CPP if text != program and not text.startswith("// src/")]
    functions = [STATEMENTS.format(number=number, text=text) for number, text in enumerate(others)]
    calls = "".join(f"snippet{number}();" for number in range(len(others)))
    whole = program.replace("int main() {", "int main() {" + calls)
    (tmp_path / "main.cpp").write_text(PREAMBLE + "".join(functions) + whole)
    fuseline.capture(lambda x: x.sin() * 2, (torch.ones(3),)).save(tmp_path / "model.ir")

    llvm = subprocess.check_output(["llvm-config-19", "--ldflags", "--libs"], text=True).split()
    libraries = [Path(COMMAND).with_name("libfuseline.a"), "-lfmt", "-lzip", *llvm]
    words = ["clang++-22", "-std=c++20", "-I", ROOT / "include", "main.cpp", *libraries]
    subprocess.run(words, cwd=tmp_path, check=True)
    printed = subprocess.check_output(["./a.out"], cwd=tmp_path, text=True)
    assert "starts with 0.76159" in printed and "mine" in printed


def test_the_targets_that_the_manual_names_exist():
    named = {
        target
        for page in manual.pages()
        for target in re.findall(r"(?:`|^)make ([a-z-]+)", page.read_text(), re.M)
    }
    assert named <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M))


def test_every_variable_of_the_environment_is_listed():
    sources = [*ROOT.glob("src/**/*.[ch]*"), *ROOT.glob("python/fuseline/**/*.py")]
    read = {
        name
        for path in sources
        for name in re.findall(r'(?:getenv|environ\S*)\("(FUSELINE_\w+)"', path.read_text())
    }
    assert read == set(re.findall(r"`(FUSELINE_\w+)`", (ROOT / "docs/environment.md").read_text()))


def test_generated_parts_are_current():
    # What LLVM makes depends on the processor.
    for path, text in manual.current_files(keeps=("machine stage",)).items():
        assert path.read_text() == text, f"{path.name} is out of date; run `make docs`"


@pytest.mark.parametrize(
    "cell, column, text",
    [(14378.3, "Eager", "14,400"), (0.04321, "s", "0.0432"), (9.996, "Lead", "10.0x")]
    + [(1972, "Tests", "1,972"), (None, "Lead", ""), (0.0, "Error", "0.00")],
)
def test_a_figure_has_three_digits(cell, column, text):
    assert results.text_of(cell, column) == text
