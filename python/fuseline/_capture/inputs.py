"""Makes a call's arguments the inputs of a recording, and gives the code stand-ins for them."""

from typing import Any

from fuseline._capture.arguments import Call, as_tensor
from fuseline._capture.declarations import Sizes, add_inputs
from fuseline._capture.recording import Recording
from fuseline._capture.stand_ins import StandIn, Traced
from fuseline._core import Unsupported


class Inputs:
    """`places` are those of the call's leaves that are inputs of the graph."""

    def __init__(self, recording: Recording, call: Call, sizes: Sizes, tells_twins: bool) -> None:
        """If it `tells_twins`, a tensor that is passed twice is one object for the code too."""
        self.places = sorted({*call.tensors, *(place for place, _ in sizes)})
        self._traced: list[Traced] = []
        leaves = [*map(as_tensor, call.leaves)]
        given = [leaves[place] for place in self.places]
        values = add_inputs(recording.recorder, call, sizes, self.places, given)
        if values is None:
            raise Unsupported("the sizes of a tensor that only PyTorch can use cannot be dynamic")

        # A real call must be able to change the objects that it is passed, so those are not copied
        # and the tensors within them stay.
        staying = set() if recording.is_trial else {id(leaves[place]) for place in call.enclosed}
        made: dict[int, Any] = {}
        for place, value, real in zip(self.places, values, given, strict=True):
            if place in call.integers:
                leaves[place] = recording.number(value)
                continue
            key = id(call.leaves[place]) if tells_twins else place
            if key not in made:
                traced = recording.tensors.add_argument(value, real)
                self._traced.append(traced)
                if value.dtype < 0 or id(call.leaves[place]) in staying:
                    recording.tensors.bind(real, traced)
                    made[key] = real
                else:
                    made[key] = recording.tensors.stand_in(traced)
                    if recording.has_autograd and real.requires_grad:
                        made[key].requires_grad_()
            leaves[place] = made[key]
        _relate_integers(call, sizes, leaves)
        self._arguments = call.with_leaves(leaves, copies=recording.is_trial)

    def take_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Afterwards only the caller keeps the stand-ins alive."""
        arguments, self._arguments = self._arguments, ((), {})
        return arguments

    def original(self, tensor: Any) -> Any:
        """The caller's own object if `tensor` stands in for one, and else `tensor`."""
        is_argument = type(tensor) is StandIn and any(tensor.traced is x for x in self._traced)
        return tensor.traced.real if is_argument else tensor


def _relate_integers(call: Call, sizes: Sizes, leaves: list[Any]) -> None:
    """An int that has the name of a size becomes that size, so a plan knows them to be one."""
    named = {
        size.name: (leaves[place], dim, size)
        for (place, dim), size in reversed(sizes.items())
        if place in call.tensors
    }
    for place in call.integers:
        own = sizes.get((place, 0))
        if own is not None and own.name in named:
            tensor, dim, size = named[own.name]
            is_same = (own.factor, own.offset) == (size.factor, size.offset)
            if is_same and leaves[place] == tensor.size(dim):
                leaves[place] = tensor.size(dim)
