"""Writes a random script of branches, loops, lists and writes through aliases.

Its tensors hold small integers, so that no rounding can change the path that it takes.
"""

from random import Random
from typing import Any

import torch

import fuseline

_TENSORS, _INTS = ["a", "b", "c"], ["m", "n"]
_DEEPEST = 3


class _Writer:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._counters: list[str] = []
        self._loops = 0
        # Most programs leave some kinds out, or nearly all would be split into regions.
        self._has = {kind: random.random() < 0.4 for kind in ("writes", "lists", "sizes", "exits")}
        self._results = random.sample([*_TENSORS, "a + b", "c[0]", "m", "n", "f"], 3)
        self._results += [random.choice(["torch.stack(l)", "l", "len(l)"])] * self._has["lists"]

    def function(self) -> str:
        lines = ["a, b, c, m, n, f, l = x, y + 1, x * y, k, 2, 0.5, [x * 2]"]
        lines += [*self._block(0, 5), self._return()]
        return "\n  ".join(["def f(x: Tensor, y: Tensor, k: int):", *lines]) + "\n"

    def _pick(self, *forms: str) -> str:
        """Fills in `T` with a tensor, `I` with an int, and `R` with the index of a row."""
        text = ""
        for letter in self._random.choice(forms):
            if letter == "R":
                text += self._random.choice(["0", "-1", self._pick("I % 2")])
            else:
                names = {"T": _TENSORS, "I": [*_INTS, *self._counters, "k", "3"]}
                text += self._random.choice(names.get(letter, [letter]))
        return text

    def _return(self) -> str:
        return "return " + ", ".join(self._results)

    def _condition(self) -> str:
        simple = ["T.sum() % 2 == 0", "bool((T > T).any())", "I < I", "I % 2 == 0", "f > 2"]
        simple += ["float(T.max()) > 3.0", "k > 1", "x.size(0) > 2"]
        return self._pick(*simple, self._pick(*simple) + " and not " + self._pick(*simple))

    def _assignment(self) -> str:
        forms = ["T = (T + T * I) % 7", "T = T", "T = T.flip(0) + 1", "T, T = T, T", "T = T - T[R]"]
        forms += ["m = (I + I) % 5", "n = int(T.sum()) % 5", "n += 1", "f = f / 2 + float(T[R, 0])"]
        if self._has["writes"]:
            forms += ["T += 1", "T[R] = T[R] * 2 % 5", "T.copy_(T + 1)", "T[:, 0] -= I", "T = T[:]"]
        if self._has["lists"]:
            forms += ["l.append(T)", "l += [T + I]", "T = l[I % len(l)]", "l[0] = T", "m = len(l)"]
        if self._has["sizes"]:
            forms += ["T = T + T[T > 2].sum()", "T = torch.cat([T, T])[1:][: x.size(0)]"]
            forms += ["T = T + T[: I % 2 + 1].sum(0)", "T = T.t().contiguous().t()"]
        return self._pick(*forms)

    def _block(self, depth: int, most: int) -> list[str]:
        count = self._random.randint(1, most)
        return [line for _ in range(count) for line in self._statement(depth)]

    def _inner(self, depth: int) -> list[str]:
        return ["  " + line for line in self._block(depth + 1, 3)]

    def _statement(self, depth: int) -> list[str]:
        kinds = ["plain"] * 4 + ["exit"] * self._has["exits"] + ["if", "loop"] * (depth < _DEEPEST)
        kind = self._random.choice(kinds)
        if kind == "plain":
            return [self._assignment()]
        if kind == "exit":
            exits = [self._return(), "assert m != 4", *["break", "continue"] * len(self._counters)]
            return [f"if {self._condition()}:", "  " + self._random.choice(exits)]
        if kind == "if":
            other = ["else:", *self._inner(depth)] if self._random.random() < 0.6 else []
            return [f"if {self._condition()}:", *self._inner(depth), *other]

        self._loops += 1
        name = f"i{self._loops}"
        iterations = self._pick(
            "2", "0", "I % 4", "x.size(0)", *["11", "40"] * (not self._counters)
        )
        head = [f"for {name} in range({iterations}):"]
        if self._random.random() < 0.35:
            more = self._random.choice(["", f" and {self._condition()}"])
            head = [f"{name} = 0", f"while {name} < {iterations}{more}:", f"  {name} += 1"]
            head[1] = head[1].replace("m % 4", "3").replace("n % 4", "3")
        self._counters.append(name)
        body = self._inner(depth)
        self._counters.pop()
        return [*head, *body]


def script_case(random: Random) -> tuple[fuseline.Graph, list[list[Any]]]:
    """A graph, and the arguments of its calls."""
    source = _Writer(random).function()
    graph = fuseline.capture(torch.jit.CompilationUnit(source).f)

    def call(rows: int) -> list[Any]:
        x, y = torch.randint(7, (2, rows, 3))
        return [x.clone(), y.clone(), random.randrange(4)]

    return graph, [call(rows) for rows in random.choice([(2, 2, 2), (2, 2, 3, 4)])]
