"""What a piece of code can reach by name, read from its bytecode."""

import dis
import functools
import sys
import types
from typing import NamedTuple

_LOAD_GLOBAL, _IMPORT_NAME = dis.opmap["LOAD_GLOBAL"], dis.opmap["IMPORT_NAME"]
_USES_GLOBAL = {
    dis.opmap[name] for name in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL")
}


class Names(NamedTuple):
    globals: frozenset[str] = frozenset()
    attributes: frozenset[str] = frozenset()  # All that it may use as the name of an attribute.
    imports: frozenset[str] = frozenset()  # As they are written, without leading dots.


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    # `dis` would take a millisecond for each function.
    instructions, globals, imports = code.co_code, set[str](), set[str]()
    for place, opcode in enumerate(instructions[::2]):
        if opcode in _USES_GLOBAL or opcode == _IMPORT_NAME:
            index = instructions[2 * place + 1]
            if instructions[2 * place - 2] == dis.EXTENDED_ARG:
                index += instructions[2 * place - 1] << 8
            has_flag = opcode == _LOAD_GLOBAL and sys.version_info >= (3, 11)
            (imports if opcode == _IMPORT_NAME else globals).add(code.co_names[index >> has_flag])
    strings = (each for each in code.co_consts if type(each) is str and each.isidentifier())
    return Names(frozenset(globals), frozenset((*code.co_names, *strings)), frozenset(imports))


def imported_modules(names: Names, package: str | None) -> set[str]:
    """The full names that the imports may stand for, in code that belongs to `package`."""
    found = set()
    for name in names.imports:
        found |= {name, name.partition(".")[0]}
        parent = package or ""
        while parent:
            found.add(f"{parent}.{name}".rstrip("."))
            parent = parent.rpartition(".")[0]
    return found - {""}
