"""An FX graph and its inputs as Python source."""

import base64
import inspect
import io
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fuseline._pickling import attributes_of

# Larger tensors are stored as `torch.save` writes them.
_MOST_LISTED = 1024

_INSTALL = """    def __init__(self):
        super().__init__()
        for path, value in {attributes}.items():
            owner = self
            *parents, name = path.split(".")
            for parent in parents:
                if not hasattr(owner, parent):
                    owner.add_module(parent, torch.nn.Module())
                owner = getattr(owner, parent)
            setattr(owner, name, value)

"""


def import_line(value: Any, name: str) -> str | None:
    """A statement that binds a module, a class or a function to `name`, if one can."""
    if inspect.ismodule(value):
        return f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
    module, own = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if not module or module == "__main__" or not own.isidentifier() or value is type(None):
        return None
    return f"from {module} import {own}" + f" as {name}" * (name != own)


def _stored(value: object) -> str:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    data = base64.b64encode(buffer.getvalue())
    return f"torch.load(io.BytesIO(base64.b64decode({data!r})), weights_only=False)"


def _literal(value: object) -> str | None:
    if isinstance(value, bool | int | float | str | None):
        return repr(value)
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    assert isinstance(value, torch.Tensor)
    is_plain = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
    if not is_plain or value.is_meta or value.is_complex() or value.numel() > _MOST_LISTED:
        return None
    device = "" if value.is_cpu else f", device={str(value.device)!r}"
    text = f"torch.tensor({value.flatten().tolist()}, dtype={value.dtype}{device})"
    text += f".view({list(value.shape)})" * (value.dim() != 1)
    if not value.is_contiguous():
        if 0 in value.stride():
            return None
        layout = f"{list(value.shape)}, {list(value.stride())}, dtype={value.dtype}{device}"
        text = f"torch.empty_strided({layout}).copy_({text})"
    return text + ".requires_grad_()" * value.requires_grad


def _inputs_text(inputs: Sequence[Any]) -> str:
    literals = [_literal(value) for value in inputs]
    if None in literals:
        return _stored(list(inputs))
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    if len({tensor.untyped_storage() for tensor in tensors}) < len(tensors):
        return _stored(list(inputs))
    return "[\n" + "".join(f"        {literal},\n" for literal in literals) + "    ]"


def to_python(module: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """Source that defines the module as `forward`, and `make_inputs`."""
    code = module.graph.python_code("self")
    source = code.src[code.src.index("def forward") :].rstrip()
    source = re.sub(r";  (\w+ = )+None$", "", source, flags=re.MULTILINE)
    attributes = attributes_of(module)
    install = _INSTALL.format(attributes=_stored(attributes)) if attributes else ""
    text = (
        f"class Repro(torch.nn.Module):\n{install}{textwrap.indent(source, '    ')}\n\n\n"
        f"forward = Repro()\n\n\ndef make_inputs():\n    return {_inputs_text(inputs)}\n"
    )

    used = set(re.findall(r"\w+", source)) - {"torch", "inf", "nan"}
    imports = [import_line(value, name) for name, value in code.globals.items() if name in used]
    imports += ["import base64", "import io"] if "base64.b64decode" in text else []
    imports += ["NoneType = type(None)"] if "NoneType" in used else []
    lines = "".join(f"{line}\n" for line in imports if line)
    return f"{lines}\n\n{text}" if lines else text
