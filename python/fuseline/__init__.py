"""Fuseline compiles PyTorch programs to native CPU code. Importing it does not import PyTorch."""

import importlib

from fuseline import passes
from fuseline._accelerate import accelerate, restore, status
from fuseline._accelerate.report import Status
from fuseline._core import (
    Block,
    Error,
    ExecutionError,
    FileCheck,
    Graph,
    InternalError,
    InvalidProgram,
    KernelProfile,
    Node,
    PassError,
    Profile,
    SourceOperator,
    Type,
    Unsupported,
    Value,
    __version__,
    interpret,
    load,
    parse,
)
from fuseline._minifier.search import Minified, minify
from fuseline._pass_manager import (
    Hooks,
    PassBase,
    PassManager,
    PassResult,
    pass_result_wrapper,
    this_before_that_pass_constraint,
)
from fuseline._program import Complexity, Program, Stats, capture, compile, complexity
from fuseline._program.build import Built
from fuseline._program.report import Report

__all__ = [
    "Block",
    "Built",
    "Complexity",
    "Error",
    "ExecutionError",
    "FileCheck",
    "Graph",
    "Hooks",
    "InternalError",
    "InvalidProgram",
    "KernelProfile",
    "Minified",
    "Node",
    "PassBase",
    "PassError",
    "PassManager",
    "PassResult",
    "Profile",
    "Program",
    "Report",
    "SourceOperator",
    "Stats",
    "Status",
    "Type",
    "Unsupported",
    "Value",
    "__version__",
    "accelerate",
    "capture",
    "compile",
    "complexity",
    "interpret",
    "load",
    "minify",
    "parse",
    "pass_result_wrapper",
    "passes",
    "restore",
    "status",
    "this_before_that_pass_constraint",
]


def __getattr__(name: str) -> object:
    """Imports `fuseline.fx` at its first use, since it needs PyTorch."""
    if name == "fx":
        return importlib.import_module("fuseline.fx")
    raise AttributeError(f"module 'fuseline' has no attribute {name!r}")
