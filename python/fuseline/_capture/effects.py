"""What the operators of a recorded call do besides computing: writes and random draws."""

import torch

from fuseline._core import Recorder


class CallEffects:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.written: list[
            torch.Tensor
        ] = []  # The tensors among them that are older than the call.
        self.has_reshaped = False  # Whether the sizes of such a tensor have changed.
        self.are_pending = False  # Whether some have been recorded, and have not yet happened.
        self.have_happened = False  # If so, running the whole graph now would repeat them.
        self._checks_before: int | None = None
        self._random_states: dict[torch.Generator, torch.Tensor] = {}

    def note(self) -> None:
        self.are_pending = True
        if self._checks_before is None:
            self._checks_before = self._recorder.late_assumptions

    def note_flush(self) -> None:
        self.have_happened |= self.are_pending
        self.are_pending = False

    @property
    def precede_a_check(self) -> bool:
        """If so, a check of data that fails would leave a call half done."""
        before = self._checks_before
        return before is not None and self._recorder.late_assumptions > before

    def keep_state(self, generator: torch.Generator) -> None:
        """`close` will put the generator back to where it is now."""
        self._random_states.setdefault(generator, generator.get_state())

    def close(self) -> None:
        for generator, state in self._random_states.items():
            generator.set_state(state)
        self.written.clear()
