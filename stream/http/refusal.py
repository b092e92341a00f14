"""A request that is not answered."""


class RefusalError(Exception):
    """The caller gets the status, and the reason as the field `error`."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status
