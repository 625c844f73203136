"""What the code of a TorchScript archive may call, and what its pickles may name.

Whatever is not listed here is refused.
"""

import ast
import functools
import pickletools
import re
from collections import defaultdict
from typing import NoReturn

from fuseline import _torch_private as private
from fuseline._core import Unsupported
from fuseline._core import schemas as known_schemas

_OPCODES = """
    PROTO STOP MARK NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 LONG1 BINFLOAT BINUNICODE
    BINUNICODE8 EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST LIST APPENDS EMPTY_DICT DICT
    SETITEMS BINPUT LONG_BINPUT BINGET LONG_BINGET BINPERSID GLOBAL REDUCE NEWOBJ BUILD
"""

_PICKLED_NAME = re.compile(
    r"""
    __torch__(\.\w+)*\ \w+
    | torch\ ([A-Za-z0-9_]+Storage | device | per_(tensor|channel)_(affine|symmetric))
    | torch\._utils\ _rebuild_(tensor | tensor_v2 | qtensor | sparse_tensor | nested_tensor)
    | torch\.jit\._pickle\ (build_(int|double|bool|tensor)list | restore_type_tag)
    | collections\ OrderedDict
    | builtins\ complex
    """,
    re.VERBOSE | re.ASCII,
)

# The classes that are written in C++, and so may do anything.
_NATIVE_CLASSES = "__torch__.torch.classes."

# The operators that are allowed besides Fuseline's own and ATen's kernels on tensors.
_OPERATORS = {
    "aten": """
        Complex ComplexImplicit __round_to_zero_floordiv _get_tracing_state _infer_size
        _list_to_tensor _no_grad_fill_ _no_grad_normal_ _no_grad_uniform_ _no_grad_zero_
        _pack_sequence _size_if_not_equal _tensor_to_list _use_cudnn_rnn_flatten_weight bin can_cast
        capitalize center cpu cuda expandtabs get_autocast_dtype grad hash hex isidentifier islower
        is_non_overlapping_and_dense is_strides_like_format isprintable istitle isupper ljust modf
        oct partition popitem promote_types rindex rjust rpartition rsplit set_grad_enabled
        splitlines swapcase title tolist wait warn zfill
    """,
    "prim": """
        ConstantChunk EnumName EnumValue ModuleContainerIndex awaitable_nowait awaitable_wait grad
        id index is_ipu is_maia is_mtia is_vulkan is_xla name nbytes
    """,
    "torchvision": "box_iou_rotated deform_conv2d nms ps_roi_align ps_roi_pool roi_align roi_pool",
}

# A kernel's string could be the name of a file, unless its parameter is one of these.
_CHOICES = "UPLO activation algorithm api_name assert_msg driver mode norm p pad_mode reduce"

_BUILTINS = """
    abs all annotate any bin bool chr complex dict divmod enumerate float getattr hasattr hash hex
    int isinstance len list max min oct ord pow print range round sorted str sum tuple
    unchecked_cast uninitialized zip
"""

# These call their first argument.
_CALLERS = "fork", "awaitable"

# TorchScript and Python read text alike if it has only these strings, and only these characters
# between them. PyTorch writes no other.
_STRING = re.compile(rb'"(?:[^"\\\n]|\\.)*"?')
_BETWEEN_STRINGS = re.compile(rb'[\w \n"()\[\]{}.,:=<>+\-*/@]*')


def _refuse(entry: str, reason: str) -> NoReturn:
    raise Unsupported(
        f"{entry} {reason}, and a model file may only compute. If you trust this one, compile the "
        "module that torch.jit.load makes of it"
    )


def check_pickle(entry: str, contents: bytes) -> None:
    opcodes = set(_OPCODES.split())
    for opcode, name, _ in pickletools.genops(contents):
        if opcode.name not in opcodes:
            _refuse(entry, f"has the instruction {opcode.name}")
        if opcode.name == "GLOBAL":
            dotted = str(name).replace(" ", ".")
            if not _PICKLED_NAME.fullmatch(str(name)) or dotted.startswith(_NATIVE_CLASSES):
                _refuse(entry, f"names {dotted}")


@functools.cache
def _is_allowed(operator: str) -> bool:
    """`operator` is as in `aten::add`."""
    space, _, name = operator.partition("::")
    if name in _OPERATORS.get(space, "").split():
        return True
    if operator in _known_operators():
        return True
    schemas = private.schemas_of_operator(operator) if space == "aten" else []
    overloads = (f"{operator}.{schema.overload_name}".rstrip(".") for schema in schemas)
    strings = {x.name for schema in schemas for x in schema.arguments if "str" in str(x.type)}
    return (
        any(map(private.has_kernel, overloads))
        and any("Tensor" in str(schema) for schema in schemas)
        and strings <= set(_CHOICES.split())
    )


def _dotted(node: ast.AST) -> list[str]:
    """The parts of a name such as `ops.prim.max`. There are none for any other expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return [node.id, *reversed(parts)] if isinstance(node, ast.Name) else []


class _Checker(ast.NodeVisitor):
    """Looks at one file of code."""

    def __init__(self, entry: str, defined: set[str]) -> None:
        self._entry, self._defined = entry, defined
        self._values: dict[str, list[ast.expr | None]] | None = None  # Of the local variables.

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        outer = self._values
        if outer is None:
            self._values = defaultdict(list)
            parts = list(ast.walk(node))
            assigned = {x.targets[0]: x.value for x in parts if isinstance(x, ast.Assign)}
            for part in parts:
                if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load):
                    self._values[part.id].append(assigned.get(part))
                elif isinstance(part, ast.arg):
                    self._values[part.arg].append(None)
        self.generic_visit(node)
        self._values = outer

    def visit_Name(self, node: ast.expr) -> None:
        match _dotted(node):
            case ["torch", name]:
                self._check_operator(f"aten::{name}")
            case ["ops", space, name]:
                self._check_operator(f"{space}::{name}")
            case ["torch" | "ops" | "fork" | "awaitable", *_]:
                _refuse(self._entry, f"uses {ast.unparse(node)} as a value")
            case ["__torch__", *_] as parts:
                path = ".".join(parts) + "."
                if path.startswith(_NATIVE_CLASSES) or _NATIVE_CLASSES.startswith(path):
                    _refuse(self._entry, f"names {path[:-1]}")
            case []:
                self.generic_visit(node)

    visit_Attribute = visit_Name

    def visit_Call(self, node: ast.Call) -> None:
        is_caller = isinstance(node.func, ast.Name) and node.func.id in _CALLERS and node.args
        callee, *arguments = node.args if is_caller else [node.func, *node.args]
        if is_caller and (self._values or {}).get(ast.unparse(node.func)):
            _refuse(self._entry, f"assigns {ast.unparse(node.func)}")
        self._check_callee(callee)
        for part in callee, *arguments, *node.keywords:
            self.visit(part)

    def _check_operator(self, operator: str) -> None:
        if not _is_allowed(operator):
            _refuse(self._entry, f"calls {operator}")

    def _check_callee(self, callee: ast.expr) -> None:
        if _dotted(callee)[:1] == ["ops"]:
            return  # It is checked as a name.
        if isinstance(callee, ast.Attribute):
            # A value that has no method of this name gets ATen's operator.
            operator = f"aten::{callee.attr}"
            if callee.attr not in self._defined or private.schemas_of_operator(operator):
                self._check_operator(operator)
            return
        if not isinstance(callee, ast.Name):
            _refuse(self._entry, "calls the result of an expression")
        values = (self._values or {}).get(callee.id, [])
        if not (values or callee.id in _BUILTINS.split() or callee.id in self._defined):
            _refuse(self._entry, f"calls {callee.id}")
        for value in values:
            if not isinstance(value, ast.Attribute) or _dotted(value)[:1] != ["__torch__"]:
                _refuse(self._entry, f"calls the variable {callee.id}")
            self._check_callee(value)


def check_code(files: dict[str, bytes]) -> None:
    """`files` has all the code of an archive, by the entries' names."""
    trees = {}
    for entry, text in files.items():
        outline = _STRING.sub(b'"', text)
        is_plain = _BETWEEN_STRINGS.fullmatch(outline) and b'""' not in outline
        if not (is_plain and re.fullmatch(rb"[ -~\n]*", text)):
            _refuse(entry, "has text that PyTorch does not write")
        trees[entry] = ast.parse(text, entry)

    nodes = (node for tree in trees.values() for node in ast.walk(tree))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for entry, tree in trees.items():
        _Checker(entry, {*defined, "__new__"}).visit(tree)


@functools.cache
def _known_operators() -> set[str]:
    return {schema.partition("(")[0].partition(".")[0] for schema in known_schemas()}
