"""Logs go to standard error."""

import json
import logging
import sys
from datetime import UTC, datetime

_HANDLER = logging.StreamHandler()


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """One JSON object on one line, with the time in UTC."""
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "logger": record.name, "message": record.getMessage()}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure() -> None:
    """Log as text, from INFO up, with Python's warnings, and without the libraries' own messages."""
    _HANDLER.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger().addHandler(_HANDLER)
    logging.getLogger("deepgbm").setLevel(logging.INFO)
    logging.captureWarnings(True)
    # The Kafka clients log every retry. What a user can act on is reported once, by the code that calls them.
    for name in ("kafka", "aiokafka", "faust", "mode", "asyncio", "aiohttp"):
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).propagate = False


def use_json() -> None:
    _HANDLER.setFormatter(_JsonFormatter())


def report(cause: str) -> None:
    """Say why the command ends."""
    if isinstance(_HANDLER.formatter, _JsonFormatter):
        logging.getLogger("deepgbm").error("%s", cause)
    else:
        print(f"error: {cause}", file=sys.stderr)
