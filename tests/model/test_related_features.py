"""Related features against a plain reference, and their promise: an event sees just the rows before it."""

import numpy as np
import pytest
from msgspec.structs import replace

from deepgbm.model.arrays import copied, nest
from deepgbm.model.data.aggregates import Aggregate, RelatedFeature
from deepgbm.model.data.reading import category_hashes
from deepgbm.model.data.schema import RelatedSource, Rows, Schema
from deepgbm.model.erasure import Erasure
from deepgbm.model.features.decoding import RowDecoder
from deepgbm.model.features.related.related_features import RelatedFeatures

HALF_LIVES = 5, 20, 100


def source_schema(numeric, hashed_as):
    return Schema(
        task="regression", label="", time="at", numeric=numeric, categorical=tuple(hashed_as), hashed_as=hashed_as
    )


def feature(name, statistic, column="", **more):
    return RelatedFeature(name=name, statistic=statistic, column=column, **more)


def shop(cap=1000):
    """Products are a lookup, whose brand is a key for the views. The user is a key and no feature."""
    of_product = feature("products.price", "number", "price"), feature("products.brand", "category", "brand")
    products = RelatedSource(
        name="products",
        is_lookup=True,
        schema=source_schema(("price",), {"sku": "item", "brand": "products.brand"}),
        keys={"item": "sku"},
        aggregates=(Aggregate(key=("item",), cap=cap, features=of_product),),
    )
    of_views = source_schema(("seconds",), {"user": "user", "item": "item", "action": "views.action"})
    of_user = (
        feature("count", "count", span=1),
        feature("age", "age"),
        feature("mean", "mean", "seconds", span=2),
        feature("carts", "sum", "action", value=category_hashes(of_views, "action")["cart"]),
        feature("latest", "number", "seconds"),
    )
    of_brand = (feature("brand count", "count", span=2),)
    views = RelatedSource(
        name="views",
        is_lookup=False,
        schema=of_views,
        keys={"user": "user", "item": "item"},
        aggregates=(
            Aggregate(key=("user",), half_lives=HALF_LIVES, cap=cap, features=of_user),
            Aggregate(key=("user", "products.brand"), half_lives=HALF_LIVES, cap=cap, features=of_brand),
        ),
    )
    return Schema(
        task="binary",
        label="bought",
        classes=("0", "1"),
        time="at",
        numeric=("products.price", "count", "age", "mean", "carts", "latest", "brand count"),
        categorical=("item", "products.brand"),
        ignored=("user",),
        related=(products, views),
    )


SCHEMA = shop()


def decoded(schema, records):
    rows, faults = RowDecoder(schema).decode(len(records), lambda name: [record.get(name) for record in records])
    assert not faults.features
    return rows


def world(seed):
    """Products' changes, views and events, each in time order. Times are so coarse that many are equal."""
    random = np.random.default_rng(seed)

    def records(count, **columns):
        times = np.sort(random.integers(1, 60, count)).tolist()
        picked = [{name: values[random.integers(len(values))] for name, values in columns.items()} for _ in times]
        return [record | {"at": time} for record, time in zip(picked, times, strict=True)]

    users = [1, 2, 3, 4, None]
    items = ["a", "b", "c", "d"]
    products = records(30, sku=items, price=range(100), brand=["x", "y", None], deleted=[False] * 4 + [True])
    views = records(200, user=users, item=items, seconds=range(50), action=["view", "cart"])
    return products, views, records(80, user=[*users, 9], item=items)


def give(features, name, records):
    state = features.sources[name]
    known = np.array([record["at"] for record in records], float)
    deleted = np.array([record.get("deleted", False) for record in records], bool)
    state.add(decoded(state.source.schema, records), known, deleted)


def given_all(products, views, schema=SCHEMA):
    features = RelatedFeatures.restore(schema, {})
    give(features, "products", products)
    give(features, "views", views)
    return features


def by_hand(products, views, event):
    def product(item, time):
        earlier = [row for row in products if row["sku"] == item and row["at"] < time]
        return earlier[-1] if earlier and not earlier[-1]["deleted"] else {}

    def weights(rows, half_life):
        return np.array([0.5 ** ((event["at"] - row["at"]) / half_life) for row in rows])

    own = product(event["item"], event["at"])
    numbers = [own.get("price", np.nan), *[np.nan] * 6]
    if event["user"] is None:
        return numbers, own.get("brand")
    seen = [row for row in views if row["user"] == event["user"] and row["at"] < event["at"]]
    numbers[1] = weights(seen, 20).sum()
    numbers[4] = weights([row for row in seen if row["action"] == "cart"], 5).sum()
    if seen:
        numbers[2] = event["at"] - seen[-1]["at"]
        numbers[3] = np.average([row["seconds"] for row in seen], weights=weights(seen, 100))
        numbers[5] = max(row["seconds"] for row in seen if row["at"] == seen[-1]["at"])
    if own.get("brand"):
        alike = [row for row in seen if product(row["item"], row["at"]).get("brand") == own["brand"]]
        numbers[6] = weights(alike, 100).sum()
    return numbers, own.get("brand")


def assert_same(rows, others):
    np.testing.assert_array_equal(rows.numbers, others.numbers)
    np.testing.assert_array_equal(rows.categories, others.categories)


@pytest.mark.parametrize("seed", range(10))
def test_each_event_gets_what_the_rows_strictly_before_it_add_up_to(seed):
    products, views, events = world(seed)
    rows = given_all(products, views).observe(decoded(SCHEMA, events))
    numbers, brands = zip(*(by_hand(products, views, event) for event in events), strict=True)
    np.testing.assert_allclose(rows.numbers, numbers, rtol=1e-4, atol=1e-5)
    assert rows.categories[:, 1].tolist() == [category_hashes(SCHEMA, "products.brand")[brand] for brand in brands]


@pytest.mark.parametrize("seed", range(10))
def test_no_row_of_the_same_or_a_later_time_changes_an_event(seed):
    products, views, events = world(seed)
    other_products, other_views, _ = world(seed + 100)
    cut = events[40]["at"]

    def with_other_future(records, others):
        return [row for row in records if row["at"] < cut] + [row for row in others if row["at"] >= cut]

    rows = given_all(products, views).observe(decoded(SCHEMA, events))
    changed = given_all(with_other_future(products, other_products), with_other_future(views, other_views))
    other_rows = changed.observe(decoded(SCHEMA, events))
    until_cut = np.array([event["at"] <= cut for event in events])
    assert_same(rows[until_cut], other_rows[until_cut])
    assert not np.array_equal(rows.numbers, other_rows.numbers, equal_nan=True)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("batch", [1, 7, 1000])
def test_a_stream_in_any_batches_with_restarts_gives_a_tables_features(seed, batch):
    products, views, events = world(seed)
    expected = given_all(products, views).observe(decoded(SCHEMA, events))

    topics = [("products", products), ("views", views), ("events", events)]
    order = np.random.default_rng(seed).permutation(3)  # of records with the same time
    stream = [(topics[place][0], record) for place in order for record in topics[place][1]]
    stream.sort(key=lambda pair: pair[1]["at"])
    features = RelatedFeatures.restore(SCHEMA, {})
    observed = []
    for start in range(0, len(stream), batch):
        fetched = {name: [row for topic, row in stream[start : start + batch] if topic == name] for name, _ in topics}
        give(features, "products", fetched["products"])
        give(features, "views", fetched["views"])
        observed.append(features.observe(decoded(SCHEMA, fetched["events"])))
        features.advance(stream[start][1]["at"])
        if start % 5 == 0:
            features = RelatedFeatures.restore(SCHEMA, copied(features.state()))
    assert_same(Rows.join(observed), expected)


def test_a_question_gets_an_events_features_in_any_order_and_changes_nothing():
    products, views, events = world(0)
    expected = given_all(products, views).observe(decoded(SCHEMA, events))
    features = given_all(products, views)
    features.observe(decoded(SCHEMA, events[:30]))
    before = copied(features.state())
    order = 30 + np.random.default_rng(0).permutation(50)
    assert_same(features.look_up(decoded(SCHEMA, events)[order]), expected[order])
    np.testing.assert_equal(features.state(), before)


def test_the_keys_and_the_queue_are_bounded_and_the_active_keys_stay():
    schema = shop(cap=50)
    views = [{"at": 1 + time // 10, "user": time if time % 2 else 0, "item": "a"} for time in range(2000)]
    features = given_all([], views, schema)
    features.shorten_queues(10)
    state = features.sources["views"]
    assert (len(state.queue), state.tables[0].size) == (10, 50)
    rows = features.observe(decoded(schema, [{"at": 201, "user": 0}, {"at": 201, "user": 1}]))
    assert rows.numbers[0, 1] > 100
    assert rows.numbers[1, 1] == 0


def test_a_record_dated_far_ahead_does_not_stop_its_keys_counts():
    features = RelatedFeatures.restore(SCHEMA, {})
    state = features.sources["views"]
    for known, time in [(10, 10), (11, 4e9), (12, 12), (13, 13)]:
        state.add(decoded(state.source.schema, [{"at": time, "user": 1}]), np.array([float(known)]))
    rows = features.observe(decoded(SCHEMA, [{"at": 14, "user": 1}]))
    assert rows.numbers[0, 1] == pytest.approx(3.6, abs=0.1)
    assert rows.numbers[0, 2] == 1


def test_timestamps_order_rows_and_events_of_a_model_without_a_time():
    products, _ = SCHEMA.related
    products = replace(products, schema=replace(products.schema, time=None))
    schema = replace(SCHEMA, time=None, numeric=("products.price",), related=(products,))
    features = RelatedFeatures.restore(schema, {})
    give(features, "products", [{"at": 5, "sku": "a", "price": 1}, {"at": 7, "sku": "a", "price": 2}])
    events = decoded(schema, [{"item": "a"}] * 4).replace(known=np.array([5.0, 6, 7, 8]))
    np.testing.assert_array_equal(features.observe(events).numbers[:, 0], [np.nan, 1, 1, 2])


def test_an_erased_key_has_a_strangers_features_and_the_others_keep_theirs():
    def asked(features, *users):
        events = decoded(SCHEMA, [{"at": 20, "user": user, "item": "a"} for user in users])
        return features.look_up(events).numbers

    features = RelatedFeatures.restore(SCHEMA, {})
    products, views = features.sources.values()
    products.add(decoded(products.source.schema, [{"at": 0, "sku": "a", "price": 5, "brand": "b"}]))
    seen = [{"at": at, "user": user, "item": "a", "seconds": at} for at in (1, 2, 9) for user in ("gone", "stays")]
    views.add(decoded(views.source.schema, seen))
    features.advance(5)  # so that the last two stay queued
    erasure = Erasure(frozenset({category_hashes(SCHEMA, "user")["gone"]}))
    state = nest(**{name: source.state_without(erasure) for name, source in features.sources.items()})
    erased = RelatedFeatures.restore(SCHEMA, state)
    np.testing.assert_array_equal(asked(erased, "gone", "stays"), asked(features, "stranger", "stays"))
    assert not any(erasure.has(array).any() for array in state.values() if array.dtype == np.uint64)
