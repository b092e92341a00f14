"""How an operator's request gets its answer: from the running learner, or else from the command itself."""

import logging
import time
from contextlib import suppress

from ..model.errors import DeepGBMError, StorageError
from ..store import requests
from ..store.damage import parsing
from ..store.directory import VersionStore
from ..store.fencing import next_request, try_to_claim
from ..store.lease import Lease
from ..store.models import model_of
from ..store.requests import Request
from ..store.version import Header, Version
from .operations import carry_out

log = logging.getLogger(__name__)
Subject = requests.Subject | DeepGBMError  # what a request is about, or why it cannot be had
_ANSWER_SECONDS = 120.0
_COMMAND_LEASE_SECONDS = 10.0


def read_subject(store: VersionStore, request: Request) -> Subject:
    try:
        with parsing():
            if isinstance(subject := requests.subject(store, request), Version) and request.action == "bootstrap":
                model_of(subject)
        return subject
    except StorageError:
        raise
    except DeepGBMError as error:
        return error


def answer(store: VersionStore, request: Request, current: Version) -> Version:
    return answer_with(read_subject(store, request), request, current)


def answer_with(subject: Subject, request: Request, current: Version) -> Version:
    """As `carry_out`, but a request that cannot be carried out gives a version that says so."""
    if isinstance(subject, DeepGBMError):
        return refusal(request, current, subject)
    try:
        return carry_out(request, current, subject)
    except DeepGBMError as error:
        return refusal(request, current, error)


def refusal(request: Request, current: Version, error: DeepGBMError) -> Version:
    log.warning("refusing the request to %s: %s", request.action, error)
    current.header.reason, current.header.progress.last_request = "refused", request.name
    return current


def submit(store: VersionStore, request: Request, enclosed: requests.Subject = None) -> Header:
    """Have the learner carry out `request`, or do it here if none runs. Returns the version that results."""

    def next_version(latest: Version, number: int) -> Version:
        return Version(latest.header.successor(number, "request"), latest.arrays, latest.logs)

    def answer_oldest(number: int) -> Version:
        latest = store.latest()
        oldest, current = next_request(store, latest.header, requests.waiting(store)), next_version(latest, number)
        return answer(store, oldest, current) if oldest else current

    before = store.latest()
    subject = store.read(request.version) if request.version else enclosed
    carry_out(request, next_version(before, before.header.version + 1), subject)  # a refusal is best given here
    requests.leave(store, request, enclosed)
    lease, deadline = Lease(store, _COMMAND_LEASE_SECONDS), time.monotonic() + _ANSWER_SECONDS
    while request in requests.waiting(store):
        if written := try_to_claim(store, lease, answer_oldest, store.write):
            next_request(store, written.header, requests.waiting(store))
            lease.release()
        elif time.monotonic() > deadline:
            raise DeepGBMError(f"the learner has not answered yet; the request stays in {store.directory} for it")
        time.sleep(0.1)
    for number in store.numbers():
        with suppress(DeepGBMError):
            if (
                number > before.header.version
                and (header := store.header(number)).progress.last_request == request.name
            ):
                return header
    return store.latest_model().header
