"""Makes aiokafka try again after every error that Kafka's protocol calls retriable, through its non-public parts.

Its own table of errors is older than the protocol's, and most of its handlers give up on a code that they do not list.
"""

import functools
from collections.abc import Callable
from typing import Any

from aiokafka import errors
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.producer import sender
from kafka import errors as protocol_errors

_NETWORK_EXCEPTION = 13  # aiokafka knows it as another error, which had this code before Kafka 0.9
_CORRUPT_MESSAGE = 2  # the protocol calls it retriable, and kafka-python does not
_TRANSACTION_HANDLERS = (
    sender.InitPIDHandler,
    sender.AddPartitionsToTxnHandler,
    sender.AddOffsetsToTxnHandler,
    sender.TxnOffsetCommitHandler,
    sender.EndTxnHandler,
)


@functools.cache
def install() -> None:
    """Patch aiokafka, once. Call it before making a producer or a consumer."""
    _complete_the_table()
    for handler in _TRANSACTION_HANDLERS:
        handler.handle_response = _retrying(handler.handle_response)
    GroupCoordinator._send_req = _raising_retriable(GroupCoordinator._send_req)


def _complete_the_table() -> None:
    """Mark in aiokafka's table of errors all that kafka-python's calls retriable, adding those that it lacks.

    That is enough for the paths which ask an error whether it is retriable.
    """
    table: dict[int, Any] = errors.kafka_errors
    for code, known in protocol_errors.kafka_errors.items():
        if not (known.retriable or code == _CORRUPT_MESSAGE):
            continue
        if code not in table or code == _NETWORK_EXCEPTION:
            table[code] = type(known.__name__, (errors.BrokerResponseError,), {"errno": code})
        table[code].retriable = True
        table[code].invalid_metadata |= known.invalid_metadata


def _retrying(handle_response: Callable[[Any, Any], Any]) -> Any:
    """Wrap aiokafka's handling of a transaction's response, so that a retriable error means to ask again."""

    def handle(handler: Any, response: Any) -> float | None:
        """Returns the seconds after which to ask again, or None for a success."""
        try:
            return handle_response(handler, response)
        except errors.KafkaError as error:
            if not error.retriable:
                raise
            return handler.handle_error()  # as if the coordinator had not answered

    return handle


def _raising_retriable(send: Callable[[Any, Any], Any]) -> Any:
    """Wrap aiokafka's request to a group's coordinator, so that a retriable code in the response is raised."""

    async def send_to_coordinator(coordinator: Any, request: Any) -> Any:
        """Every caller tries again if this raises a retriable error.

        aiokafka would not even look at the code of an OffsetFetch, and take a refusal for a group without offsets.
        """
        response = await send(coordinator, request)
        error = errors.for_code(getattr(response, "error_code", 0))
        if error.retriable:
            coordinator.coordinator_dead()
            raise error()
        return response

    return send_to_coordinator
