"""Publishes the predictions of the version that an operator has pinned, while the live model learns on."""

from typing import Self

from ...model.arrays import State
from ..stage import Answer, Context, Stage


class Pin(Stage):
    name = "pin"

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        return cls(context, state) if context.pinned else None

    def answer(self, answer: Answer) -> None:
        if pinned := self.context.pinned:
            answer.model, answer.predictions = pinned, pinned.predictions(answer.logged)
