"""The learner's stages, in the order in which each hears of an event."""

from .correction import CorrectionStage
from .entities import Entities
from .labels.one_class import OneClassCheck
from .labels.slow_outcomes import SlowOutcomes
from .monitoring.drift_monitor import DriftMonitor
from .monitoring.recent_scores import RecentScores
from .monitoring.unknown_keys import UnknownKeySample
from .policy.decisions import DecisionPolicy
from .policy.quantiles import Quantiles
from .safety.guard import Guard
from .safety.pin import Pin
from .safety.target_scale import TargetScale
from .safety.weight_bound import WeightBound
from .stage import Stage
from .training.compute_budget import ComputeBudget
from .training.negative_sampling import NegativeSampling
from .training.refits import Refits, ReplayBufferStage

STAGES: list[type[Stage]] = [
    DriftMonitor,
    RecentScores,
    UnknownKeySample,
    OneClassCheck,
    SlowOutcomes,
    CorrectionStage,
    Guard,
    Pin,
    Quantiles,
    DecisionPolicy,
    WeightBound,
    TargetScale,
    Entities,
    NegativeSampling,
    ComputeBudget,
    ReplayBufferStage,
    Refits,
]
