"""The examples that go from a module to a C program."""

import re
import subprocess
import sys

import pytest

from support import ROOT


def run_example(name, folder):
    words = [sys.executable, ROOT / f"examples/{name}.py", folder]
    return subprocess.check_output(words, text=True, timeout=600)


def test_a_streamed_signal_is_the_whole_signals_result(tmp_path):
    assert run_example("stream_audio", tmp_path).count("of eager's signal") == 4


def test_keywords_are_spotted(tmp_path):
    heard = re.findall(r"(\d) s: (\w+)", run_example("spot_keywords", tmp_path))
    assert heard == [("0", "go"), ("2", "yes"), ("3", "stop"), ("5", "no")]


def test_the_stop_sign_is_found(tmp_path):
    pytest.importorskip("timm")
    (line,) = run_example("detect_objects", tmp_path).splitlines()
    assert line.startswith("stop sign")
    assert list(map(int, re.findall(r"\d+", line)[2:])) == pytest.approx([189, 59, 411, 281], abs=8)


def test_a_simulation_keeps_its_energy(tmp_path):
    runs = run_example("simulate_forces", tmp_path).strip().split("\n\n")
    assert len(runs) == 2
    for run in runs:
        start = float(re.findall(r"in eager is (\S+)", run)[0])
        steps = [tuple(map(float, x)) for x in re.findall(r"potential (\S+), total (\S+)", run)]
        assert [total for _, total in steps] == pytest.approx([start] * 5, rel=1e-3)
        assert min(potential for potential, _ in steps) < 1.005 * start
