"""Fuseline compiles PyTorch programs to native CPU code. Importing it does not import PyTorch."""

from fuseline import passes
from fuseline._core import (
    Block,
    Error,
    ExecutionError,
    Graph,
    InternalError,
    InvalidProgram,
    Node,
    Type,
    Unsupported,
    Value,
    __version__,
    interpret,
    load,
    parse,
)
from fuseline._program import Program, Stats, capture, compile

__all__ = [
    "Block",
    "Error",
    "ExecutionError",
    "Graph",
    "InternalError",
    "InvalidProgram",
    "Node",
    "Program",
    "Stats",
    "Type",
    "Unsupported",
    "Value",
    "__version__",
    "capture",
    "compile",
    "interpret",
    "load",
    "parse",
    "passes",
]
