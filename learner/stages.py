"""The one list of stages, in the order in which each hears of an event, and which of them each role has."""

from ..model.arrays import State, section
from ..model.data.schema import Schema
from .correction import CorrectionStage
from .entities import Entities
from .feature_operator import FeatureOperator
from .labels.one_class import OneClassCheck
from .labels.slow_outcomes import SlowOutcomes
from .monitoring.drift_monitor import DriftMonitor
from .monitoring.recent_scores import RecentScores
from .monitoring.shadow_sample import ShadowSample
from .monitoring.unknown_keys import UnknownKeySample
from .monitoring.uplift import ControlGroupScores
from .policy.decisions import DecisionPolicy
from .policy.quantiles import Quantiles
from .related import Related
from .safety.guard import Guard
from .safety.kept_corrections import KeptCorrections
from .safety.pin import Pin
from .safety.target_scale import TargetScale
from .safety.weight_bound import WeightBound
from .stage import OperatorStates, Role, Stage
from .training.compute_budget import ComputeBudget
from .training.negative_sampling import NegativeSampling
from .training.network_replay import NetworkReplay
from .training.refits import Refits
from .training.replay_buffer_stage import ReplayBufferStage

STAGES: list[type[Stage]] = [
    Related,  # first, since its features are columns like any other to the rest
    DriftMonitor,
    RecentScores,
    ShadowSample,
    ControlGroupScores,
    UnknownKeySample,
    OneClassCheck,
    SlowOutcomes,
    CorrectionStage,
    Guard,
    KeptCorrections,
    Pin,
    Quantiles,
    DecisionPolicy,
    WeightBound,
    TargetScale,
    Entities,
    NegativeSampling,
    ComputeBudget,
    ReplayBufferStage,
    NetworkReplay,
    Refits,
]

# A learner has every stage. Another role has those that are, or derive from, one of these.
_KINDS_OF_ROLE: dict[Role, tuple[type[Stage], ...]] = {
    Role.LEARNER: (Stage,),
    Role.SCORER: (FeatureOperator, Quantiles, DecisionPolicy),
    Role.JOINER: (
        FeatureOperator,
        SlowOutcomes,
        CorrectionStage,
        WeightBound,
        Pin,
        Quantiles,
        DecisionPolicy,
        DriftMonitor,
        UnknownKeySample,
    ),
    Role.BOOTSTRAP_HEAD: (ReplayBufferStage, NetworkReplay),  # its rows already have their features
    Role.BOOTSTRAP_REST: (FeatureOperator, RecentScores, WeightBound, NegativeSampling, ReplayBufferStage, Refits),
}


def stages_of(role: Role) -> list[type[Stage]]:
    """The stages that `role` may have, in the order of `STAGES`."""
    return [kind for kind in STAGES if issubclass(kind, _KINDS_OF_ROLE[role])]


def restore_operators(schema: Schema, arrays: State) -> OperatorStates:
    """For a scorer: the keyed state of each feature operator that `schema` declares, on a version's `arrays`."""
    states: OperatorStates = {}
    for kind in STAGES:
        if issubclass(kind, FeatureOperator):
            features = kind.restore(schema, section(arrays, kind.name))
            if features is not None:
                states[kind.name] = features
    return states
