"""Logs go to standard error."""

import logging
import sys


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger().addHandler(handler)
    logging.getLogger("deepgbm").setLevel(logging.INFO)
    # The Kafka clients log every retry. What a user can act on is reported once, by the code that calls them.
    for name in ("kafka", "aiokafka", "faust", "mode", "asyncio"):
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).propagate = False


def report(cause: str) -> None:
    """Say why the command ends."""
    print(f"error: {cause}", file=sys.stderr)
