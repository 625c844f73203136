"""Which operators the table holds, and PyTorch's own samples for some of them."""

import re

import torch

from fuseline import _core
from support import ROOT, needs_torchscript, run_python


def test_core_aten_is_in_the_table():
    def is_core(name):
        kind, _, overload = name.removeprefix("aten::").partition(".")
        return torch.Tag.core in getattr(getattr(torch.ops.aten, kind), overload or "default").tags

    schemas = [schema for schema in torch._C._jit_get_all_schemas() if "aten::" in schema.name]
    names = {f"{schema.name}.{schema.overload_name}".rstrip(".") for schema in schemas}
    core = set(filter(is_core, names))
    assert len(core) > 150
    assert core <= {schema.partition("(")[0] for schema in _core.schemas()}


def test_each_operator_names_the_file_that_declares_it():
    for family in set(_core.families().values()):
        assert (ROOT / f"src/ops/families/{family}.cpp").exists(), family


def run_tool(name, *arguments):
    """In a process of its own, since importing PyTorch's tests changes its global settings."""
    script = f"import runpy; runpy.run_path({str(ROOT / 'tools' / name)!r}, run_name='__main__')"
    return run_python(script, *arguments, timeout=900)


def test_a_slice_of_opinfo_matches_eager():
    dtypes = "float32,float64,int64,bool,bfloat16"
    report = run_tool("opinfo.py", "--dtypes", dtypes, "--every", "30", "--samples", "2")
    natives = re.findall(r"` \| \d+ \| (\d+) \| \d+ \| \d+ \| 0 \|", report)  # With none wrong.
    assert len(natives) == 15 and sum(map(int, natives)) > 120, report


@needs_torchscript
def test_a_slice_of_the_scripted_nn_tables_leaves_only_tensor_work():
    report = run_tool("nn_tables.py", "--every", "7")
    cases, failed, clean, native = map(int, re.findall(r"\d+", report.splitlines()[-1])[:4])
    assert cases == clean == native > 35 and failed == 0, report
