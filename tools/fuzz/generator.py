"""Builds a random graph, one operator at a time, while eager runs it and so keeps it valid."""

from collections import Counter
from dataclasses import dataclass, field
from random import Random
from typing import Any

import torch

from fuseline import Graph, Value
from fuseline._aten import type_text
from fuzz import eager
from fuzz.arguments import BadGuess, Guess
from fuzz.control import script_case
from fuzz.memory import copied, storage_of, tensors_in
from fuzz.operators import REFUSALS, Operator, candidates, groups
from fuzz.terms import Scope, Size, Term, draw_symbols
from fuzz.unspecified import Unspecified

_GROUP_WEIGHTS = {
    "element-wise": 24,
    "view": 22,
    "of one tensor": 18,
    "of several tensors": 16,
    "element-wise write": 6,
    "write": 6,
    "number": 4,
    "factory": 3,
    "random": 1,
}
SCRIPT_PERIOD = 8  # One seed in this many gives a script with control flow.
_GUESSES = 400
_GUESSES_ON_RESULTS = 60


@dataclass
class Case:
    """A graph, and the arguments of the calls that one program of it gets, in order."""

    graph: Graph
    calls: list[list[Any]]
    seed: int
    dropped: Counter[str] = field(default_factory=Counter)
    """The guesses at arguments that an exclusion has kept out of the graph, by its reason."""


def generate(seed: int) -> Case:
    """The case for `seed`. Seeds take each operator of the table in turn, but for the scripts."""
    torch.default_generator.manual_seed(seed)
    random = Random(seed)
    if seed % SCRIPT_PERIOD == SCRIPT_PERIOD - 1:
        return Case(*script_case(random), seed)
    turn = seed - seed // SCRIPT_PERIOD
    calls = random.choice([1, 1, 4])
    symbols = draw_symbols(random, calls) if calls > 1 else []
    scope = Scope(random, calls, symbols, random.choice([3_000] * 12 + [20_000] * 7 + [200_000]))

    # Leaving out whole groups lets the others meet more often.
    weights = {name: _GROUP_WEIGHTS[name] * random.choice([0.05, 1, 1, 2]) for name in groups()}
    names = random.choices(list(weights), list(weights.values()), k=random.randint(0, 11))
    operators = [random.choice(groups()[name]) for name in names]
    operators.insert(random.randint(0, len(names)), candidates()[turn % len(candidates())])

    builder = _Builder(scope)
    if not all(map(builder.add, operators)) or scope.chance(0.08):
        builder.add_refused(random.choice(operators))
    return Case(*builder.finish(), seed, builder.dropped)


class _Builder:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._graph = Graph()
        self._calls: list[list[Any]] = [[] for _ in range(scope.calls)]
        self._size_names: dict[Size, str] = {}
        self._results: list[Term] = []
        self._constant_storages: set[int] = set()
        self._last_outputs: list[Value] = []
        self._has_drawn = False
        self._has_failed = False
        self.dropped: Counter[str] = Counter()

    def add(self, operator: Operator) -> bool:
        """Adds a valid use of `operator` if it finds one. Returns whether more can follow."""
        if operator.is_random and self._has_drawn:
            return True
        for attempt in range(_GUESSES):
            arguments = self._guess(operator, fresh=attempt >= _GUESSES_ON_RESULTS)
            if arguments is None:
                continue
            # Sizes of 0 and 1 come in the later calls, and there an error is worth testing too.
            needed = 2 if self._scope.chance(0.1) else self._scope.calls
            outcomes = []
            for call in range(self._scope.calls):
                outcomes.append(self._try(operator, arguments, call))
                if outcomes[-1] == "unusable" or (outcomes[-1] == "refused" and call < needed):
                    break
            else:
                self._commit(operator, arguments)
                break
        return not self._has_failed

    def add_refused(self, operator: Operator) -> None:
        """Ends the program with a use of `operator` that PyTorch refuses."""
        if self._has_failed or (operator.is_random and self._has_drawn):
            return
        for _ in range(_GUESSES_ON_RESULTS):
            arguments = self._guess(operator, fresh=False)
            if arguments is not None and self._try(operator, arguments, 0) == "refused":
                self._commit(operator, arguments)
                return

    def finish(self) -> tuple[Graph, list[list[Any]]]:
        """Returns most unused results and some others, and shuffles the calls."""
        for term in self._results:
            assert term.value is not None
            wanted = self._scope.chance(0.12 if term.value.users else 0.9)
            if (wanted or term is self._results[-1]) and not self._is_constant(term):
                self._graph.add_output(term.value)
        for value in self._last_outputs:
            self._graph.add_output(value)
        return self._graph, self._scope.random.sample(self._calls, len(self._calls))

    def _guess(self, operator: Operator, fresh: bool) -> list[Term] | None:
        try:
            arguments = Guess(self._scope, operator, fresh).arguments
        except BadGuess:
            return None
        # A constant that is written would be state, which eager does not keep between calls.
        return None if any(self._is_constant(arguments[i]) for i in operator.written) else arguments

    def _is_constant(self, term: Term) -> bool:
        return any(storage_of(x) in self._constant_storages for x in tensors_in(term.data[0]))

    def _try(self, operator: Operator, arguments: list[Term], call: int) -> str:
        given = [term.data[call] for term in arguments]
        try:
            results = eager.apply(operator, copied(given) if operator.written else given)
        except Unspecified as unspecified:
            self.dropped[unspecified.reason] += 1
            return "unusable"
        except REFUSALS:
            return "refused"
        if any(tensor.is_complex() for tensor in tensors_in(results)):
            return "unusable"  # The model of rounding knows only real numbers.
        sizes = [tensor.numel() for tensor in tensors_in(results)]
        return "unusable" if sum(sizes) > 2 * self._scope.most_elements else "valid"

    def _commit(self, operator: Operator, arguments: list[Term]) -> None:
        values = [self._value(term, i in operator.written) for i, term in enumerate(arguments)]
        self._has_drawn |= operator.is_random
        try:
            results = [
                eager.apply(operator, [term.data[call] for term in arguments])
                for call in range(self._scope.calls)
            ]
        except (*REFUSALS, Unspecified):
            node = self._graph.insert(operator.kind, values, ["Any"] * len(operator.schema.returns))
            self._last_outputs, self._has_failed = node.outputs, True
            return
        node = self._graph.insert(operator.kind, values, [_type_of(item) for item in results[0]])
        for value, *data in zip(node.outputs, *results, strict=True):
            self._remember(Term(data, value))

    def _remember(self, term: Term) -> None:
        assert term.value is not None
        self._results.append(term)
        if term.is_tensor and len({tensor.dim() for tensor in term.data}) > 1:
            return
        self._scope.terms.append(term)
        if _type_of(term.data[0]) == "Tensor[]" and len(set(map(len, term.data))) == 1:
            count = len(term.data[0])
            if 0 < count <= 8:
                node = self._graph.insert("prim::ListUnpack", [term.value], ["Tensor"] * count)
                for value, *data in zip(node.outputs, *term.data, strict=True):
                    self._remember(Term(data, value))

    def _value(self, term: Term, written: bool = False) -> Value:
        if term.value is None:
            if term.is_tensor:
                term.value = self._new_tensor(term, written)
                self._scope.terms.insert(0, term)
            else:
                term.value = self._new_plain(term)
        return term.value

    def _new_plain(self, term: Term) -> Value:
        first = term.data[0]
        varies = bool([*tensors_in(first)]) or any(item != first for item in term.data[1:])
        if term.items is not None and (varies or _type_of(first) == "Tensor?[]"):
            items = [self._value(item) for item in term.items]
            return self._graph.insert("prim::ListConstruct", items, [_type_of(first)]).outputs[0]
        if varies:
            for tensor in self._scope.tensors():
                if tuple(term.data) in tensor.shape:
                    dim = self._graph.constant(tensor.shape.index(tuple(term.data)))
                    size = self._graph.insert("aten::size", [self._value(tensor), dim], ["int"])
                    return size.outputs[0]
        if varies or (type(first) is float and self._scope.chance(0.2)):
            return self._new_input(term.data, _type_of(first))
        return self._graph.constant(first)

    def _new_tensor(self, term: Term, written: bool) -> Value:
        is_fixed = not written and all(len(set(size)) == 1 for size in term.shape)
        if is_fixed and self._graph.inputs and self._scope.chance(0.25):
            # In place, since lists of arguments already hold these tensors.
            for tensor in term.data[1:]:
                tensor.set_(term.data[0])
            self._constant_storages.add(storage_of(term.data[0]))
            return self._graph.constant(term.data[0])

        originals = copied(term.data)
        value = self._new_input(originals, self._declared_type(term))
        if term.shape and self._scope.chance(0.06):
            self._add_overlapping_input(term, originals)
        return value

    def _add_overlapping_input(self, term: Term, originals: list[torch.Tensor]) -> None:
        views = [lambda x: x[...], lambda x: x[1:], lambda x: x.transpose(0, -1)]
        view = self._scope.random.choice(views)
        other = Term([view(tensor) for tensor in term.data])
        other.value = self._new_input([*map(view, originals)], self._declared_type(other))
        self._scope.terms.append(other)

    def _new_input(self, data: list[Any], declared: str) -> Value:
        for call, item in zip(self._calls, data, strict=True):
            call.append(item)
        return self._graph.add_input(f"x{len(self._graph.inputs)}", declared)

    def _declared_type(self, term: Term) -> str:
        """A size that differs between the calls has a name, or sometimes is `*`."""
        if self._scope.chance(0.05 if self._scope.symbols else 0.5):
            return "Tensor"

        def text(size: Size) -> str:
            if self._scope.chance(0.12):
                return "*"
            if len(set(size)) == 1:
                return str(size[0])
            return self._size_names.setdefault(size, f"n{len(self._size_names)}")

        return f"{type_text(term.data[0]).partition('(')[0]}({', '.join(map(text, term.shape))})"


def _type_of(example: object) -> str:
    if isinstance(example, list):
        if any(item is None for item in example):
            return "Tensor?[]"
        return (_type_of(example[0]) if example else "Tensor") + "[]"
    if isinstance(example, torch.device):
        return "Device"
    return "Tensor" if isinstance(example, torch.Tensor) else type_text(example)
