"""Publishes the predictions of the version that an operator has pinned, while the live model learns on."""

from typing import Self

from ...model.arrays import State
from ..stage import Answer, Context, Role, Stage


class Pin(Stage):
    name = "pin"

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """The stage, or None unless a version is pinned. A joiner gets a pinned model while the guard asks for one."""
        return cls(context, state) if context.pinned or context.role is Role.JOINER else None

    def answer(self, answer: Answer) -> None:
        """Replace the live model's predictions with the pinned one's, which then gives the reasons too."""
        if pinned := self.context.pinned:
            answer.model = pinned
            answer.predictions = pinned.predictions(answer.logged)
