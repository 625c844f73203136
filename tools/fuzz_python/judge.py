"""Calls a random module eagerly and as a program, each in a world of its own, and compares."""

import dataclasses
import random
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim

import fuseline
from fuzz_python.generator import CHANGES, PRELUDE, choices, generate

_CALLS = 12

# What both sides must agree on after each call, besides its result and its arguments.
_VISIBLE = "COUNT, LOG, TABLE, ARRAY.tolist(), OUTER.total, OUTER.calls, Model.step, DRAWS.random()"


def _plain(value: Any) -> Any:
    """Equal for values with the same classes, structure and elements."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.tolist()
    if dataclasses.is_dataclass(value):
        return type(value).__name__, _plain(vars(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value), [_plain(item) for item in value]
    return type(value), value


def _arguments(seed: int) -> tuple[Any, ...]:
    draws, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def tensor(*sizes: int) -> torch.Tensor:
        return torch.randint(-3, 6, sizes, generator=generator).double()

    x = tensor(draws.choice([0, 1, 2, 3, 3, 3, 4, 4, 7]), 3)
    y = draws.choice([x, tensor(3, 2).t(), *[tensor(draws.choice([1, 2, 2, 5]), 3)] * 6])
    return x, y, draws.choice([0, 1, 2, 2, 2, 5]), {"vector": tensor(3), "number": 1}


def _outcome(function: Callable[..., Any], seed: int) -> Any:
    arguments = _arguments(seed)
    try:
        return _plain((function(*arguments), arguments))
    except AssertionError as failure:
        return repr(failure), _plain(arguments)


def _compile(module: torch.nn.Module, draws: random.Random) -> fuseline.Program:
    shapes = draws.choice([None, None, ({0: Dim.AUTO}, {0: Dim.AUTO}, None, None)])
    example = draws.choice([None, _arguments(draws.getrandbits(32))])
    try:
        return fuseline.compile(module, example, dynamic_shapes=shapes)
    except (AssertionError, IndexError, fuseline.InvalidProgram):  # Eager may reject the example.
        return fuseline.compile(module, dynamic_shapes=shapes)


def check(seed: int) -> str | None:
    """A report if the program of this seed does anything else than eager."""
    draws = random.Random(seed)
    body = generate(draws)
    ours, theirs = dict[str, Any](__name__="ours"), dict[str, Any](__name__="theirs")
    for world in ours, theirs:
        exec(compile(PRELUDE + body, f"<seed {seed}>", "exec"), world)
    history = []
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program, eager = _compile(ours["Model"](), draws), theirs["Model"]()
        for _ in range(_CALLS):
            if draws.random() < 0.25:
                history.append(draws.choice(choices(CHANGES)))
                for world in ours, theirs:
                    exec(history[-1], world)
            call = draws.getrandbits(32)
            history.append(f"call {_arguments(call)}")
            try:
                want = _outcome(eager, call), _plain(eval(_VISIBLE, theirs))
            except (IndexError, RuntimeError):
                return None  # What a call has done before an operator fails is not defined.
            try:
                got = _outcome(program, call), _plain(eval(_VISIBLE, ours))
            except Exception as failure:
                got = failure, None
            if got != want:
                return "\n".join([f"seed {seed}:", body, *history, f"got  {got}", f"want {want}"])
    return None
