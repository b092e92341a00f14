"""How an operator's request, such as a rollback, gets its answer: from the running learner, or else from the command.

A request waits as a file in the model directory. Its answer is the next version, whose `last_request` names it. Its
subject is what it is about: a version, a change of columns, or nothing.

A version is a numbered, saved state of the model. The lease is the file that shows whether a learner is writing them.
"""

import logging
import time
from contextlib import suppress
from functools import partial

from ..model.errors import DeepGBMError, StorageError
from ..store import erasures, requests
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
_ANSWER_SECONDS = 120.0  # that a command waits for a learner. The request stays, so giving up loses nothing
_COMMAND_LEASE_SECONDS = 10.0  # a command that dies while it writes keeps a learner out for this long
_POLL_SECONDS = 0.1  # a shorter time sees the answer sooner, for more requests to the store


def read_subject(store: VersionStore, request: Request) -> Subject:
    """Read what a request is about. If that is damaged or missing, the error is returned, to refuse the request by."""
    try:
        with parsing():
            subject = requests.subject(store, request)
            if request.action in requests.WITH_NEW_MODEL and isinstance(subject, Version):
                model_of(subject)  # to find out now whether it can be loaded
        return subject
    except StorageError:  # the store may answer next time
        raise
    except DeepGBMError as error:
        return error


def answer(store: VersionStore, request: Request, current: Version) -> Version:
    """Read a request's subject, and return `current` with the request carried out or refused."""
    return answer_with(read_subject(store, request), request, current)


def answer_with(subject: Subject, request: Request, current: Version) -> Version:
    """`current` with the request carried out, or if that cannot be done, marked as refusing it."""
    if isinstance(subject, DeepGBMError):
        return refusal(request, current, subject)
    try:
        return carry_out(request, current, subject)
    except DeepGBMError as error:
        return refusal(request, current, error)


def refusal(request: Request, current: Version, error: DeepGBMError) -> Version:
    """Log why a request is refused, and mark `current`, in place, as the version that refuses it."""
    log.warning("refusing the request to %s: %s", request.action, error)
    current.header.reason = "refused"
    current.header.progress.last_request = request.name
    return current


def submit(store: VersionStore, request: Request, enclosed: requests.Subject = None) -> Header:
    """Have the learner carry out `request`, or do it here if none runs. Returns the header of the answering version.

    `enclosed` is a subject that the directory does not hold yet, such as a new bootstrap.
    """
    if request.version and erasures.any_unfinished(store):
        raise DeepGBMError("an erasure is not finished, so that version may hold its keys; run `deepgbm forget` again")
    before = store.latest()
    subject = store.read(request.version) if request.version else enclosed
    if request.action != "forget":  # which is never refused
        # A trial, since only a refusal that is raised here can give the user its reason.
        carry_out(request, _renumbered(before, before.header.version + 1), subject)
    requests.leave(store, request, enclosed)
    _await_answer(store, request)
    return _answering_header(store, request, after=before.header.version)


def _renumbered(latest: Version, number: int) -> Version:
    """The state of `latest`, under the header of the version after it."""
    return Version(latest.header.successor(number, "request"), latest.arrays, latest.logs)


def _await_answer(store: VersionStore, request: Request) -> None:
    """Wait until `request` has been answered. While no learner holds the lease, answer the waiting requests here."""
    lease = Lease(store, _COMMAND_LEASE_SECONDS)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while request in requests.waiting(store):
        if written := try_to_claim(store, lease, partial(_answer_oldest, store), store.write):
            next_request(store, written.header, requests.waiting(store))  # which clears the answered one away
            lease.release()
        elif time.monotonic() > deadline:
            raise DeepGBMError(f"the learner has not answered yet; the request stays in {store.directory} for it")
        time.sleep(_POLL_SECONDS)


def _answer_oldest(store: VersionStore, number: int) -> Version:
    """Version `number`: the latest one, with the oldest waiting request answered, if there is any."""
    latest = store.latest()
    oldest = next_request(store, latest.header, requests.waiting(store))
    current = _renumbered(latest, number)
    return answer(store, oldest, current) if oldest else current


def _answering_header(store: VersionStore, request: Request, after: int) -> Header:
    """The header of the first version beyond `after` that names `request`, or the latest if none is left."""
    for number in store.numbers():
        if number <= after:
            continue
        with suppress(DeepGBMError):  # it is damaged, or has just been pruned
            header = store.header(number)
            if header.progress.last_request == request.name:
                return header
    return store.latest_model().header
