"""The state of the block filter: a table of Gaussian beliefs, each about one block of weights.

Blocks come in groups, such as one group for each candidate column. A group has a block for each of its keys, and an
idle block makes way once it is full. One `key_index` finds the blocks of all groups, by the keys that `hashed_keys`
gives. A block has its weights' means and their full covariance, in units of the prior's standard deviations, so a new
block is zeros and the identity.

Certainty fades with the clock, which counts learned events. The fading is applied lazily, when a block is used.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from .. import key_index
from ..arrays import Array, State, without
from ..bit_mixing import GOLDEN_RATIO, SPLITMIX_FIRST, bucket_of
from ..compiled import REORDERED, compiled
from ..key_index import ABSENT
from ..named_fields import with_fields, without_fields

DRIFT = 2e-6  # the share of its certainty that a block loses with each event. More follows change, and explores more
TREND_SIZE = 8  # the first weights of each block, whose recent errors are followed to detect a change
_DRIFT_KEYS = 1000  # a group with more keys fades more slowly in proportion, as each of its blocks gets fewer labels
_DRIFTING_VARIANCE = 0.5  # a weight with a wider prior is no more likely to move
_LEAST_FADING = 1e-3  # a share of the certainty. Less than this waits, which saves a pass over the covariance
_EVICTION_SAMPLE = 8  # blocks, of which the idlest makes way. More find an idler one, and take longer
_POOL_WIDTH = 16  # values in a row of the pool, which is what a delta has or lacks
_NO_KEY = 0

_GROUP = np.dtype(
    [
        ("first_block", "i8"),
        ("blocks", "i8"),
        ("first_row", "i8"),  # of the pool
        ("rows_per_block", "i8"),
        ("first_input", "i8"),  # where its weights' inputs start, among an event's
        ("size", "i8"),  # the weights in each of its blocks
    ],
    align=True,
)
_TIMES = np.dtype([("faded_at", "f8"), ("learned_at", "f8")], align=True)
_COUNTS = np.dtype([("clock", "f8"), ("change_evidence", "f8")], align=True)


class Group(NamedTuple):
    """What a new group of blocks is to be like."""

    usual_keys: int  # about how many it will see
    blocks: int  # its room for keys
    first_input: int  # where its weights' inputs start, among an event's
    priors: Array  # the prior variance of each weight of a block


class Block(NamedTuple):
    """Views of one block's part of the pool."""

    means: Array  # [size]
    covariance: Array  # [size, size]


class BlockTable(NamedTuple):
    groups: Array  # a record of `_GROUP` for each
    priors: Array  # float32 [groups, largest size]: standard deviations
    drifts: Array  # [groups]: the share of its certainty that a block loses with each event
    keys: Array  # uint64 [blocks]
    times: Array  # a record of `_TIMES` for each block
    trends: Array  # float32 [blocks, TREND_SIZE]: quick weights that predict the filter's recent errors
    pool: Array  # float32 [rows, _POOL_WIDTH]: each block's means and then its covariance, in whole rows
    counts: Array  # one record of `_COUNTS`
    # These follow from the keys, and are not saved.
    heads: Array  # this and `links` are the `key_index` of the blocks that have a key
    links: Array
    filled_to: Array  # [groups]: a block before which the group has no free one

    @classmethod
    def start(cls, groups: list[Group]) -> Self:
        """An empty table, with the groups' blocks one after another."""
        records = np.zeros(len(groups), _GROUP)
        priors = np.zeros((len(groups), max(len(group.priors) for group in groups)), np.float32)
        blocks = 0
        rows = 0
        for place, group in enumerate(groups):
            size = len(group.priors)
            rows_per_block = math.ceil((size + size * size) / _POOL_WIDTH)
            records[place] = (blocks, group.blocks, rows, rows_per_block, group.first_input, size)
            priors[place, :size] = np.sqrt(group.priors)
            blocks += group.blocks
            rows += group.blocks * rows_per_block
        return cls._indexed(
            groups=records,
            priors=priors,
            drifts=np.array([DRIFT / max(group.usual_keys / _DRIFT_KEYS, 1) for group in groups]),
            keys=np.zeros(blocks, np.uint64),
            times=np.zeros(blocks, _TIMES),
            trends=np.zeros((blocks, TREND_SIZE), np.float32),
            pool=np.zeros((rows, _POOL_WIDTH), np.float32),
            counts=np.zeros(1, _COUNTS),
        )

    @classmethod
    def restore(cls, state: State) -> Self:
        """A view of a saved `state`, which learning then changes in place."""
        records = {
            "groups": with_fields(state["groups"], _GROUP),
            "times": with_fields(state["times"], _TIMES),
            "counts": state["counts"].view(_COUNTS),
        }
        return cls._indexed(**state | records)

    @classmethod
    def _indexed(cls, **arrays: Array) -> Self:
        """The table of these saved arrays, with an index of its keys."""
        keys = arrays["keys"]
        heads = np.full(len(keys), ABSENT, np.int32)
        links = np.empty(len(keys), np.int32)
        _link_taken(keys, heads, links)
        return cls(**arrays, heads=heads, links=links, filled_to=arrays["groups"]["first_block"].copy())

    def state(self) -> State:
        return without(self._asdict(), "heads", "links", "filled_to") | {
            "groups": without_fields(self.groups),
            "times": without_fields(self.times),
            "counts": self.counts.view(np.float64),
        }

    def with_groups(self, kept: Array) -> Self:
        """The table with only the groups that the mask `kept` marks. The others' blocks stay, unused."""
        return self._replace(
            groups=self.groups[kept],
            priors=self.priors[kept],
            drifts=self.drifts[kept],
            filled_to=self.filled_to[kept],
        )

    def without_values(self, values: Array) -> Self:
        """Empty the blocks that these values have in any group, in place. Returns the table with its index mended."""
        keys = hashed_keys(values[:, None], self.groups["first_block"])
        for group, group_keys in enumerate(keys.T):
            blocks = np.flatnonzero(np.isin(self.keys, group_keys))
            self.pool[self.rows_of(group, blocks)] = 0
            self.trends[blocks] = 0
            self.times[blocks] = 0
            self.keys[blocks] = _NO_KEY
        return self.restore(self.state())

    def rows_of(self, group: int, blocks: Array) -> Array:
        """The rows of the pool that hold these `blocks` of one group."""
        record = self.groups[group]
        first_rows = record["first_row"] + (np.unique(blocks) - record["first_block"]) * record["rows_per_block"]
        return (first_rows[:, None] + np.arange(record["rows_per_block"])).ravel()


def hashed_keys(values: Array, first_blocks: Array) -> Array:
    """The keys of uint64 `values` in the groups that have these first blocks. Saved tables hold them.

    A value has another key in each group, and the low bits are mixed even for the bits of a round number.
    """
    salts = (first_blocks.astype(np.uint64) + np.uint64(1)) * SPLITMIX_FIRST
    mixed = (values ^ salts) * GOLDEN_RATIO
    return mixed ^ (mixed >> np.uint64(32))


@compiled(allocates=False, nogil=True)
def _link_taken(keys: Array, heads: Array, links: Array) -> None:
    """Fill an empty index with the blocks that have a key."""
    for block in range(len(keys)):
        if keys[block] != _NO_KEY:
            key_index.link(keys, heads, links, block)


@compiled(inline="always")
def find(table: BlockTable, key: np.uint64) -> int:
    """The number of the key's block, or ABSENT."""
    return key_index.find(table.keys, table.heads, table.links, key)


@compiled(allocates=False)
def _vacate(table: BlockTable, group: int, key: np.uint64) -> int:
    """A block for a new key: the group's first free one, or else the idlest of a sample, which leaves the index.

    The key chooses the sample, so that a restored table makes the same choices.
    """
    first_block = table.groups[group].first_block
    blocks = table.groups[group].blocks
    while table.filled_to[group] < first_block + blocks:
        block = table.filled_to[group]
        table.filled_to[group] += 1
        if table.keys[block] == _NO_KEY:
            return block
    sample_start = np.int64(bucket_of(key, blocks))
    idlest = first_block + sample_start
    for offset in range(1, _EVICTION_SAMPLE):
        block = first_block + (sample_start + offset) % blocks
        if table.times[block]["learned_at"] < table.times[idlest]["learned_at"]:
            idlest = block
    key_index.unlink(table.keys, table.heads, table.links, idlest)
    return idlest


@compiled(inline="always")
def belief(table: BlockTable, group: int, block: int) -> Block:
    """A block's means and covariance as they are stored, without the fading that is due."""
    record = table.groups[group]
    size = record.size
    start = (record.first_row + (block - record.first_block) * record.rows_per_block) * _POOL_WIDTH
    values = table.pool.reshape(-1)[start : start + size + size * size]
    return Block(values[:size], values[size:].reshape(size, size))


@compiled(inline="always")
def fading_due(table: BlockTable, group: int, block: int) -> float:
    """The share of its certainty that a block has lost since the fading was last applied to it."""
    elapsed = table.counts[0].clock - table.times[block]["faded_at"]
    return 1 - np.exp(-table.drifts[group] * elapsed)


@compiled(inline="always")
def kept_scale(fading: float, prior_deviation: float) -> float:
    """The factor by which `fading` multiplies a weight's row and column of the covariance.

    What that takes from the weight's variance is replaced by as much of its prior's.
    """
    drifting_share = min(1.0, _DRIFTING_VARIANCE / (prior_deviation * prior_deviation))
    return np.sqrt(1 - fading * drifting_share)


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED)
def claim(table: BlockTable, group: int, key: np.uint64) -> int:
    """The number of the key's block, made ready to learn: faded until now, or at the prior if the key is new."""
    block = find(table, key)
    clock = table.counts[0].clock
    if block == ABSENT:
        block = _vacate(table, group, key)
        table.keys[block] = key
        key_index.link(table.keys, table.heads, table.links, block)
        _reset(table, group, block)
        table.times[block]["faded_at"] = clock
    fading = fading_due(table, group, block)
    if fading > _LEAST_FADING:
        _fade(table, group, block, fading)
        table.times[block]["faded_at"] = clock
    table.times[block]["learned_at"] = clock
    return block


@compiled()
def _reset(table: BlockTable, group: int, block: int) -> None:
    """Put a block back to the prior, with no trend."""
    means, covariance = belief(table, group, block)
    table.trends[block] = 0
    means[:] = 0
    covariance[:] = 0
    for place in range(len(means)):
        covariance[place, place] = 1


@compiled(error_model="numpy", fastmath=REORDERED)
def _fade(table: BlockTable, group: int, block: int, fading: float) -> None:
    """Move a block's covariance towards the prior's, which is the identity, by the share `fading`."""
    covariance = belief(table, group, block).covariance
    size = len(covariance)
    kept = np.empty(size, np.float32)
    for place in range(size):
        kept[place] = kept_scale(fading, table.priors[group, place])
    for row in range(size):
        for column in range(size):
            covariance[row, column] *= kept[row] * kept[column]
        covariance[row, row] += 1 - kept[row] ** 2
