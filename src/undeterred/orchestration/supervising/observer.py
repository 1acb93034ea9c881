"""How a supervisor tells whoever started it what is going on."""

from collections.abc import Sequence


class Observer:
    """Receives a supervisor's progress. This base class ignores it, as the store has it all."""

    def notice(self, text: str) -> None:
        """Something happened that the user would want to know of at once."""

    def output(self, trial_id: int, rank: int | None, lines: Sequence[str]) -> None:
        """A trial printed these lines. Called from other threads, and must not block."""

    def refresh(self, waiting_for: Sequence[str]) -> None:
        """The store has caught up. `waiting_for` names those who hold every slot."""
