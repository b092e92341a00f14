"""Keeps a scorer or a server up with the model directory, beside the event loop.

A `Follower` finds the state to serve, on a thread. This has it look for versions and deltas at their pace, hands out
a session that predicts with that state, refits the quantiles to each version, and saves the moving threshold. While
nothing is predicted or learned it rests, and looks only seldom.

A scorer and a server only predict. A version is a saved state of the model, and a delta holds what a running learner
has changed since. The store is the model directory. The moving threshold is the one that keeps the share of flagged
events at --alert-rate. A version's origin is its schema, and the version from `bootstrap` or `columns` that it descends
from.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..learner.policy.decisions import DecisionPolicy, check_policy
from ..learner.policy.kept_threshold import KeptThreshold
from ..learner.policy.quantiles import Quantiles
from ..learner.settings import PolicySettings
from ..model.arrays import State
from ..model.data.derivations import declared, refuse_contradictions
from ..model.data.schema import Schema
from ..model.errors import DeepGBMError, StorageError
from ..online.carried_version import carried_version
from ..online.follower import Follower, Served
from ..online.records.router import InputSettings
from ..online.session import Session
from ..store.directory import VersionStore
from ..store.version import Header
from .monitoring.health import Health
from .monitoring.metrics import by_label, decision_metrics, version_metrics
from .related.needs import require_topics

log = logging.getLogger(__name__)
_DELTA_POLL_SECONDS = 0.2  # a shorter time gives a fresher model, for more requests to the store
_KEEP_SECONDS = 5.0  # between saves of the moving threshold, so a crash loses about this much of it
_FIT_SPACING = 10  # times the length of a fit of the quantiles until the next, so they take a tenth of the time at most
_REST_SECONDS = 25.0  # between looks while nothing is predicted or learned. A learner keeps its deltas for longer
_CATCH_UP_SECONDS = 0.5  # the longest that an event waits for the look after a rest, since the store may hang


def _damage_in(look: Callable[[], None]) -> DeepGBMError | None:
    """Run `look`, and return any error about what the store holds. Only a failure of the store itself is raised."""
    try:
        look()
    except StorageError:
        raise
    except DeepGBMError as error:
        return error
    return None


class Following:
    def __init__(
        self,
        store: VersionStore,
        role: str,
        inputs: InputSettings,
        settings: PolicySettings,
        related: Collection[str] = (),
    ) -> None:
        """Load the state to serve. The moving threshold is saved under `role`.

        `related` are the sources whose topics the command was given.
        """
        self.store = store
        self._related = related
        self.directory = store.directory
        self._inputs = inputs
        self._settings = settings
        self._follower = Follower(store, self._check_fit)
        self._quantiles: Quantiles | None = None
        self._quantiles_of: Header | None = None  # the version that they were fitted to
        self._next_fit = 0.0  # the earliest time for it
        self._renew_quantiles()
        self._threshold = KeptThreshold(store, role, settings.alert_rate) if settings.alert_rate else None
        self._decisions_when_kept = 0
        self._start_session(self.current, self._threshold.read() if self._threshold else {})
        self._complaints: dict[str, str] = {}  # the latest warning on each subject, so that it is not repeated
        self._awake = asyncio.Event()  # clear from the start of a rest until the look that follows it is done
        self._awake.set()
        self._woken = asyncio.Event()  # set to end a rest

    def _check_fit(self, schema: Schema) -> None:
        """Raise for a model that does not fit this command's settings, so that it is not served."""
        check_policy(self._settings, schema)
        require_topics(schema, self._related)
        transform = self._inputs.transform
        refuse_contradictions(schema.derived, declared(transform.derive, transform.root), "the model")

    @property
    def current(self) -> Served:
        """The latest state to predict with."""
        return self._follower.current

    def _start_session(self, served: Served, policy_state: State, earlier: Session | None = None) -> None:
        """Make a new session for `served`. It carries on the counters of the `earlier` one."""
        session = Session(
            served.model,
            served.header.version,
            served.operators,
            self._inputs,
            self._settings,
            policy_state=policy_state,
        )
        policy = session.pipeline.needed(DecisionPolicy)
        if earlier:  # before a scrape can see the new counters at 0
            session.outcomes = earlier.outcomes
            policy.decisions = self.policy.decisions
        self._model_id = served.header.model_id
        self._erasures = served.header.progress.erasures
        self.policy: DecisionPolicy = policy
        self._session = session

    def session(self, served: Served | None = None) -> Session:
        """A session that predicts with `served`, by default the current state, until the next call.

        Other columns need a new session. So does an erasure, since a session counts entities and related rows by
        itself. So does another model, which also starts its moving threshold anew.
        """
        served = served or self.current
        earlier = self._session
        has_other_columns = served.model is not earlier.model and served.model.schema != earlier.schema
        if served.header.model_id != self._model_id:
            self._start_session(served, {}, earlier)
        elif has_other_columns or served.header.progress.erasures > self._erasures:
            self._start_session(served, self.policy.state(), earlier)
        self._session.use(served.model, served.header.version, served.operators)
        quantiles = self._quantiles  # read once, as another thread replaces it
        if quantiles is not None and self._session.quantiles is not quantiles:
            self._session.use_quantiles(quantiles)
        return self._session

    def _renew_quantiles(self) -> None:
        """Fit the quantiles to the served version, if that is due. It reads the whole version, which may be slow."""
        served = self.current
        started = time.monotonic()
        if not self._quantiles_are_due(served.header, started):
            return
        is_first_fit = self._quantiles is None  # whose time includes compiling
        version = carried_version(self.store.read(served.header.version), served.model.schema)
        self._quantiles = Quantiles(self._settings.quantiles, served.model, version)
        self._quantiles_of = served.header
        if not is_first_fit:
            self._next_fit = started + _FIT_SPACING * (time.monotonic() - started)

    def _quantiles_are_due(self, served: Header, now: float) -> bool:
        """Whether to fit quantiles to this version. Soon after a fit, versions of the same origin are skipped."""
        if not self._settings.quantiles:
            return False
        fitted_to = self._quantiles_of
        if fitted_to is None:
            return True
        if fitted_to.time == served.time and fitted_to.snapshot == served.snapshot:
            return False
        return now >= self._next_fit or fitted_to.origin != served.origin

    def wake(self) -> None:
        """Look at the store at the usual pace again, beginning now."""
        self.store.pace.note_work()
        if not self._awake.is_set():
            self._woken.set()

    async def ready(self) -> bool:
        """End a rest, and wait briefly for the look after it, so that no answer is stale. Returns whether it rested."""
        self.wake()
        if self._awake.is_set():
            return False
        with suppress(TimeoutError):
            await asyncio.wait_for(self._awake.wait(), _CATCH_UP_SECONDS)
        self._awake.set()
        return True

    async def _rest(self) -> None:
        """Sleep for the length of a rest, or until `wake` is called."""
        self._woken.clear()
        self._awake.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._woken.wait(), _REST_SECONDS)

    async def follow(self, health: Health, period: float) -> None:
        """For ever: look for versions every `period` seconds and for deltas more often, and save the threshold."""
        follower = self._follower
        refreshed_at = kept_at = time.monotonic()
        while True:
            if self.store.pace.resting:
                await self._rest()
            else:
                await asyncio.sleep(min(period, _DELTA_POLL_SECONDS if follower.expects_deltas else _KEEP_SECONDS))
            if time.monotonic() - refreshed_at >= period:
                refreshed_at = time.monotonic()
                await self._look(health, "versions", follower.refresh)
                if self._settings.quantiles:
                    await self._look(health, "quantiles", self._renew_quantiles)
            await self._look(health, "deltas", lambda: follower.follow(time.monotonic()))
            self._awake.set()
            if time.monotonic() - kept_at >= _KEEP_SECONDS:
                kept_at = time.monotonic()
                await self.keep_threshold()

    async def keep_threshold(self) -> None:
        """Save the moving threshold for a restart, if decisions were made since, and it is still this model's."""
        decisions = sum(self.policy.decisions.values())
        is_current_models = self._model_id == self.current.header.model_id
        if self._threshold and decisions != self._decisions_when_kept and is_current_models:
            self._decisions_when_kept = decisions
            await asyncio.to_thread(self._threshold.write, self.policy.state())

    async def _look(self, health: Health, subject: str, look: Callable[[], None]) -> None:
        """Run one look at the store on a thread. An error is logged once, and the present state goes on serving.

        Only a store that does not answer counts against `health`. One that holds something damaged is no stall.
        """
        try:
            with health.attempt("store", f"the model directory does not give its {subject}"):
                damage = await asyncio.to_thread(_damage_in, look)
            if damage:
                raise damage
            self._complaints.pop(subject, None)
        except DeepGBMError as error:
            if str(error) != self._complaints.get(subject):
                log.warning("%s; going on with version %d", error, self.current.header.version)
            self._complaints[subject] = str(error)

    def collect(self) -> Iterator[Metric]:
        """A scorer's metrics for Prometheus: its records, its version, its decisions, and whether it is live."""
        yield by_label(
            CounterMetricFamily, "deepgbm_events", "Records taken in, by outcome.", "outcome", self._session.outcomes
        )
        yield from version_metrics(self.current.header)
        yield from decision_metrics(self.policy)
        refused = len(self._follower.refused)
        yield CounterMetricFamily("deepgbm_refused_versions", "Versions that were damaged or too new to load.", refused)
        yield GaugeMetricFamily("deepgbm_live", "1 while it follows a learner's deltas.", self._follower.live)
