"""Renews a transactional id that the brokers have dropped, as they do after 7 idle days by default.

The request names the producer's old number and epoch (KIP-360). So the coordinator refuses it if another producer has
the id by now, where a new producer's request would fence that one off.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from aiokafka.client import CoordinationType
from aiokafka.errors import IncompatibleBrokerVersion, InvalidProducerEpoch, InvalidProducerIdMapping, ProducerFenced
from aiokafka.producer.sender import InitPIDHandler
from aiokafka.producer.transaction_manager import PidAndEpoch
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import CompactString, Int16, Int32, Int64, Schema, TaggedFields

from ...model.errors import DeepGBMError

log = logging.getLogger(__name__)
CheckOwner = Callable[[], Awaitable[None]]  # raises if another process has taken over the work


def renew_when_dropped(sender: Any, check_owner: CheckOwner) -> None:
    """Make an aiokafka producer's `sender` renew its id if the first request of a transaction finds it dropped.

    That request adds either partitions or offsets to the transaction.
    """

    def renewing(add_to_transaction: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[None]]:
        async def add(addition: Any) -> None:
            try:
                await add_to_transaction(addition)
            except InvalidProducerIdMapping:
                if not sender._txn_manager.is_empty_transaction():
                    raise
                await _renew(sender, check_owner)  # nothing has been sent, and the sender will ask again

        return add

    sender._do_add_partitions_to_txn = renewing(sender._do_add_partitions_to_txn)
    sender._do_add_offsets_to_txn = renewing(sender._do_add_offsets_to_txn)


async def _renew(sender: Any, check_owner: CheckOwner) -> None:
    """Ask the coordinator for a new producer number, checking before and after that this process still owns the work.

    The coordinator cannot tell of a successor whose id it has dropped too, so `check_owner` must.
    """
    name = sender._txn_manager.transactional_id
    await check_owner()
    coordinator = await sender._find_coordinator(CoordinationType.TRANSACTION, name)
    try:
        renewed = await _Renewal(sender).do(coordinator)
    except (IncompatibleBrokerVersion, NotImplementedError):
        raise DeepGBMError(
            f"the brokers have dropped the idle transactional id {name!r}; before Kafka 2.5, only a restart renews it"
        ) from None
    if renewed:
        await check_owner()
        log.info("the brokers had dropped the idle transactional id %r; it is renewed", name)


class _InitProducerIdResponseV3(Response):
    API_KEY = 22  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]
    API_VERSION = 3  # pyright: ignore[reportAssignmentType, reportIncompatibleMethodOverride]
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("error_code", Int16),
        ("producer_id", Int64),
        ("producer_epoch", Int16),
        ("tags", TaggedFields),
    )


class _InitProducerIdV3(RequestStruct):
    API_KEY = 22
    API_VERSION = 3
    FLEXIBLE_VERSION = True
    RESPONSE_TYPE = _InitProducerIdResponseV3
    SCHEMA = Schema(
        ("transactional_id", CompactString("utf-8")),
        ("transaction_timeout_ms", Int32),
        ("producer_id", Int64),
        ("producer_epoch", Int16),
        ("tags", TaggedFields),
    )


class _RenewalRequest(Request[_InitProducerIdV3]):
    API_KEY = 22

    def __init__(self, transactions: Any) -> None:
        self._transactions = transactions

    def build(self, request_struct_class: type[_InitProducerIdV3]) -> _InitProducerIdV3:
        old = self._transactions
        return request_struct_class(
            old.transactional_id, old.transaction_timeout_ms, old.producer_id, old.producer_epoch, {}
        )


class _Renewal(InitPIDHandler):
    def create_request(self) -> Any:
        return _RenewalRequest(self._sender._txn_manager)

    def handle_response(self, resp: Any) -> Any:
        """Take on the new number and epoch, with sequence numbers from 0, or raise if another producer has the id."""
        if resp.error_code == InvalidProducerEpoch.errno:
            raise ProducerFenced()
        if resp.error_code:
            return super().handle_response(resp)
        transactions = self._sender._txn_manager
        transactions._pid_and_epoch = PidAndEpoch(resp.producer_id, resp.producer_epoch)
        transactions._sequence_numbers.clear()
        return None
