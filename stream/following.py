"""Keeps a scorer or a server up with the model directory, beside the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..learner.policy.decisions import DecisionPolicy, check_policy
from ..learner.policy.kept_threshold import KeptThreshold
from ..learner.policy.quantiles import Quantiles
from ..learner.settings import PolicySettings
from ..model.arrays import State
from ..model.errors import DeepGBMError, StorageError
from ..online.carried_version import carried_version
from ..online.follower import Follower, Served
from ..online.records.router import InputSettings
from ..online.session import Session
from ..store.directory import VersionStore
from .monitoring.health import Health
from .monitoring.metrics import by_label, decision_metrics, version_metrics

log = logging.getLogger(__name__)
_DELTA_POLL_SECONDS = 0.2
_KEEP_SECONDS = 5.0
_REST_AFTER_READ = 10  # times its length
_REST_SECONDS = 25.0  # between looks while nothing is predicted or learned. A learner keeps its deltas for longer
_CATCH_UP_SECONDS = 0.5  # the longest that an event waits for the look after a rest, since the store may hang


def _damage_in(look: Callable[[], None]) -> DeepGBMError | None:
    """A store that answers is no stall, whatever it holds."""
    try:
        return look()
    except StorageError:
        raise
    except DeepGBMError as error:
        return error


class Following:
    def __init__(
        self,
        store: VersionStore,
        role: str,
        inputs: InputSettings,
        settings: PolicySettings,
        kind: type[Session] = Session,
    ) -> None:
        self._kind = kind
        self._follower = Follower(store, lambda schema: check_policy(settings, schema))
        self._threshold = KeptThreshold(store, role, settings.alert_rate) if settings.alert_rate else None
        self.directory, self._inputs, self._settings = store.directory, inputs, settings
        self._store, self._quantiles, self._quantiles_of, self._quantiles_due = store, None, None, 0.0
        self._renew_quantiles()
        self._start(self.current, self._threshold.read() if self._threshold else {})
        self._complaints: dict[str, str] = {}  # the latest warning on each subject, so that it is not repeated
        self._decided = 0  # when the threshold was last kept
        self._awake = asyncio.Event()  # clear from the start of a rest until the look that follows it is done
        self._awake.set()
        self._woken = asyncio.Event()

    @property
    def current(self) -> Served:
        return self._follower.current

    def _start(self, served: Served, threshold: State, earlier: Session | None = None) -> None:
        policy = DecisionPolicy(self._settings, served.model.schema, threshold)
        session = self._kind(served.model, served.header.version, served.entities, self._inputs, policy)
        if earlier:  # before a scrape can see the new counters at 0
            session.outcomes = earlier.outcomes
            policy.decisions = self.policy.decisions
        self._model_id = served.header.model_id
        self.policy = policy
        self._session = session

    def session(self, served: Served | None = None) -> Session:
        """It predicts with `served`, by default the current state, until the next call.

        Another model gets a new session and policy, as the entity counts and the threshold were the old one's.
        """
        served, session, policy = served or self.current, self._session, self.policy
        same = served.header.model_id == self._model_id
        if not same or (served.model is not session.model and served.model.schema != session.schema):
            self._start(served, policy.state() if same else {}, session)
        self._session.use(served.model, served.header.version, served.entities)
        if self._session.quantiles is not self._quantiles:
            self._session.use_quantiles(self._quantiles)
        return self._session

    def _renew_quantiles(self) -> None:
        """It reads a whole version, so after a slow read it skips some of the same bootstrap."""
        served, before, started = self.current, self._quantiles_of, time.monotonic()
        if not self._settings.quantiles:
            return
        if before and before.time == served.header.time and before.snapshot == served.header.snapshot:
            return
        if not before or started >= self._quantiles_due or before.origin != served.header.origin:
            version = carried_version(self._store.read(served.header.version), served.model.schema)
            self._quantiles = Quantiles(self._settings.quantiles, served.model, version)
            self._quantiles_of = served.header
            self._quantiles_due = started + _REST_AFTER_READ * (time.monotonic() - started) * bool(before)

    def wake(self) -> None:
        """Look at the store at the usual pace again, beginning now."""
        self._store.pace.note_work()
        if not self._awake.is_set():
            self._woken.set()

    async def ready(self) -> bool:
        """Await it before predicting, so that a rest makes no answer stale. Returns whether it had rested."""
        self.wake()
        if self._awake.is_set():
            return False
        with suppress(TimeoutError):
            await asyncio.wait_for(self._awake.wait(), _CATCH_UP_SECONDS)
        self._awake.set()
        return True

    async def _rest(self) -> None:
        self._woken.clear()
        self._awake.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._woken.wait(), _REST_SECONDS)

    async def follow(self, health: Health, period: float) -> None:
        follower, refreshed, kept = self._follower, time.monotonic(), time.monotonic()
        while True:
            if self._store.pace.resting:
                await self._rest()
            else:
                await asyncio.sleep(min(period, _DELTA_POLL_SECONDS if follower.expects_deltas else _KEEP_SECONDS))
            if time.monotonic() - refreshed >= period:
                refreshed = time.monotonic()
                await self._look(health, "versions", follower.refresh)
                if self._settings.quantiles:
                    await self._look(health, "quantiles", self._renew_quantiles)
            await self._look(health, "deltas", lambda: follower.follow(time.monotonic()))
            self._awake.set()
            if time.monotonic() - kept >= _KEEP_SECONDS:
                kept = time.monotonic()
                await self.keep_threshold()

    async def keep_threshold(self) -> None:
        decided = sum(self.policy.decisions.values())
        if self._threshold and decided != self._decided and self._model_id == self.current.header.model_id:
            self._decided = decided
            await asyncio.to_thread(self._threshold.write, self.policy.state())

    async def _look(self, health: Health, subject: str, look: Callable[[], None]) -> None:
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
        yield by_label(
            CounterMetricFamily, "deepgbm_events", "Records taken in, by outcome.", "outcome", self._session.outcomes
        )
        yield from version_metrics(self.current.header)
        yield from decision_metrics(self.policy)
        refused = len(self._follower.refused)
        yield CounterMetricFamily("deepgbm_refused_versions", "Versions that were damaged or too new to load.", refused)
        yield GaugeMetricFamily("deepgbm_live", "1 while it follows a learner's deltas.", self._follower.live)
