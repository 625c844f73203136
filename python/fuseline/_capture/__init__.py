"""Captures Python code by recording the operators that it dispatches."""
