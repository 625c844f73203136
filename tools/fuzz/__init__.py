"""Random programs, compared between compiled code, the interpreter and eager PyTorch."""

import os

# Odd arguments draw many warnings from ATen, which Python's filters do not reach.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
