"""Related tables from a user's side: finding their keys and features, predicting with them, and each refusal."""

import json
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from deepgbm.bootstrap import bootstrap
from deepgbm.bootstrap.examination import Examined
from deepgbm.learner.answer import Arrival
from deepgbm.learner.monitoring.status import status_of
from deepgbm.learner.stages import restore_operators
from deepgbm.model import DeepGBMError
from deepgbm.model.data.reading import category_hashes
from deepgbm.model.features.decoding import RowDecoder
from deepgbm.online import OnlineModel, Predictor, backtest
from deepgbm.online.forgetting import forget
from deepgbm.online.learning_session import LearningSession
from deepgbm.online.mlflow_model import _load_pyfunc
from deepgbm.online.requests import submit
from deepgbm.online.session import Session
from deepgbm.store.directory import VersionStore
from deepgbm.store.models import model_of
from deepgbm.store.requests import new_request
from deepgbm.store.segments import applied
from support import QUICK, deepgbm, refusal

START = datetime(2024, 3, 1)
EVENTS = 4000
OFFLINE = 3000
SETTINGS = QUICK | {"label": "bought", "id": "offer", "time": "at"}


def shop():
    """Offers with ids only. A cart of the product, a rich country and a low price each make a sale likelier."""
    random = np.random.default_rng(0)
    wealth = random.normal(size=40)
    country = random.integers(40, size=2000)
    price = random.uniform(1, 100, 1500).round(2)
    customer = random.integers(2000, size=EVENTS)
    product = random.integers(1500, size=EVENTS)
    minutes = 10 * np.arange(EVENTS) + 100
    carted = random.random(EVENTS) < 0.3
    margins = 3 * carted + 1.2 * wealth[country[customer]] - 0.03 * price[product]

    def times(minutes):
        return [START + timedelta(minutes=minute) for minute in minutes.tolist()]

    events = {"offer": range(EVENTS), "at": times(minutes), "customer": customer, "product_id": product}
    events["bought"] = random.random(EVENTS) < 1 / (1 + np.exp(-margins))
    views = {
        "at": times(minutes - random.integers(1, 30, EVENTS)),
        "customer": customer,
        "product_id": product,
        "action": np.where(carted, "cart", "view"),
    }
    related = {
        "countries": pl.DataFrame({"country": [f"k{number}" for number in range(40)], "wealth": wealth}),
        "customers": pl.DataFrame({"customer": map(str, range(2000)), "country": [f"k{number}" for number in country]}),
        "products": pl.DataFrame({"id": range(1500), "price": price}),
        "views": pl.DataFrame(views),
        "noise": pl.DataFrame({"customer": range(2000), "luck": random.normal(size=2000)}),
    }
    return pl.DataFrame(events), related


OFFERS, RELATED = shop()
LATER = OFFERS[OFFLINE:]
EARLY_VIEWS = RELATED["views"].filter(pl.col("at") < OFFERS["at"][OFFLINE - 1])
LATE_VIEWS = RELATED["views"].filter(pl.col("at") >= OFFERS["at"][OFFLINE - 1])


@pytest.fixture(scope="module")
def first_version(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    bootstrap(OFFERS[:OFFLINE], out=folder, related=RELATED | {"views": EARLY_VIEWS}, **SETTINGS)
    return VersionStore(folder).latest()


@pytest.fixture
def model(first_version, tmp_path):
    VersionStore(tmp_path / "model").write(first_version)
    return tmp_path / "model"


def loss(frame, events=LATER):
    chances = frame["prediction"].to_numpy()
    return -np.log(np.where(events["bought"], chances, 1 - chances)).mean()


def test_the_bootstrap_finds_keys_kinds_and_features_and_leaves_out_noise(first_version):
    schema = first_version.header.origin.schema
    sources = {source.name: source for source in schema.related}
    assert {name: source.is_lookup for name, source in sources.items()} == {
        "customers": True,
        "countries": True,
        "products": True,
        "views": False,
    }
    assert sources["products"].keys == {"product_id": "id"}
    assert sources["countries"].keys == {"customers.country": "country"}
    assert {"countries.wealth", "products.price"} <= schema.related_features
    assert any("action" in feature.name for feature in sources["views"].features)
    assert set(schema.inputs) == {"customer", "product_id", "at"}


def test_a_backtest_gains_from_them_and_its_report_names_them():
    alone = backtest(OFFERS, peers="none", warmup=0.5, **SETTINGS)
    helped = backtest(OFFERS, peers="none", warmup=0.5, related=RELATED, **SETTINGS)
    assert helped.scores["learning model"]["log_loss"] < 0.8 * alone.scores["learning model"]["log_loss"]
    assert helped.scores["frozen snapshot"]["log_loss"] < 0.8 * alone.scores["learning model"]["log_loss"]
    assert "countries.wealth" in helped.html()


def test_predictions_need_the_fresh_rows_and_count_none_twice(model):
    predictor = Predictor(model)
    with pytest.raises(DeepGBMError, match=r"needs the related table 'views'.*--related views=TABLE"):
        predictor.predict(LATER)
    fresh = predictor.predict(LATER, related={"views": LATE_VIEWS})
    assert loss(fresh) < 0.9 * loss(predictor.predict(LATER, related={"views": []}))
    overlapping = RELATED["views"].filter(pl.col("at") > START + timedelta(days=5))
    for views in (RELATED["views"], overlapping, LATE_VIEWS.reverse().to_dicts()):
        np.testing.assert_allclose(
            predictor.predict(LATER, related={"views": views})["prediction"], fresh["prediction"]
        )


@pytest.mark.parametrize("row", [100, 2000, 3500])
def test_no_later_row_changes_a_prediction(model, row):
    now = OFFERS["at"][row]
    views = RELATED["views"]
    about_the_event = OFFERS[row].select("at", "customer", "product_id", action=pl.lit("cart"))
    other_future = pl.concat([views.filter(pl.col("at") < now), about_the_event])
    predictor = Predictor(model)
    events = OFFERS[row - 50 : row + 1]
    assert predictor.predict(events, related={"views": views}).equals(
        predictor.predict(events, related={"views": other_future})
    )


def test_a_fresh_lookup_row_replaces_the_models_for_one_call(model):
    predictor = Predictor(model)
    event = OFFERS[OFFLINE - 1]
    before = predictor.predict(event, explain=True)
    prices = [{"products": {"id": event["product_id"][0], "price": price}} for price in (1.0, 99.0)]
    cheap, dear = (predictor.predict(event, related=related)["prediction"][0] for related in prices)
    assert cheap > dear
    assert predictor.predict(event, explain=True).equals(before)
    assert "contribution_products.price" in before.columns


def test_an_online_model_gives_the_same_whether_rows_come_ahead_or_in_turn_and_saves_them(model):
    ahead = OnlineModel(model)
    with pytest.raises(DeepGBMError, match="add_related"):
        ahead.learn(LATER)
    ahead.add_related({"views": RELATED["views"]})
    expected = pl.concat(ahead.learn(piece) for piece in LATER.iter_slices(250))

    predicted = []
    given_until = EARLY_VIEWS["at"].max()
    for piece in LATER.iter_slices(250):
        in_turn = OnlineModel(model)
        in_turn.add_related(
            {"views": LATE_VIEWS.filter(pl.col("at").is_between(given_until, piece["at"].max(), "right"))}
        )
        given_until = piece["at"].max()
        predicted.append(in_turn.learn(piece))
        in_turn.save()
    np.testing.assert_allclose(pl.concat(predicted)["prediction"], expected["prediction"], atol=1e-6)


def test_a_scorer_gets_a_learners_features_from_deltas_or_from_its_own_rows(first_version):
    schema = first_version.header.origin.schema
    source = next(source for source in schema.related if source.name == "views")

    def decoded(frame, schema):
        return RowDecoder(schema).decode(
            len(frame), lambda name: frame[name].to_list() if name in frame else [None] * len(frame)
        )[0]

    views = decoded(LATE_VIEWS, source.schema)
    events = decoded(LATER, schema)
    learner = LearningSession(first_version)
    arrays = applied(first_version.arrays, learner.model_changes())
    reading = Session(model_of(first_version), 1, restore_operators(schema, first_version.arrays))
    for session in (learner, reading):
        session.take_related("views", views, views.times)
        session.observe(events[:500], Arrival.EVENT)
    arrays = applied(arrays, learner.model_changes())
    following = Session(model_of(first_version), 1, restore_operators(schema, arrays))
    reading.use(following.model, 2, restore_operators(schema, first_version.arrays))

    expected = learner.observe(events[500:], Arrival.EVENT)
    for scorer in (following, reading):
        np.testing.assert_array_equal(scorer.observe(events[500:], Arrival.EVENT).numbers, expected.numbers)


def test_a_rollback_keeps_the_related_rows(model):
    online = OnlineModel(model)
    online.add_related({"views": LATE_VIEWS})
    online.learn(LATER[:500])
    online.save()
    submit(VersionStore(model), new_request("rollback", 1))
    assert loss(Predictor(model).predict(LATER[500:]), LATER[500:]) < 0.55


def test_a_new_model_brings_its_own_copy_of_a_lookup_without_a_topic(model, tmp_path):
    online = OnlineModel(model)
    online.add_related({"products": RELATED["products"].with_columns(pl.col("price") + 50)})
    online.save(tmp_path / "dearer")
    dearer = VersionStore(tmp_path / "dearer").latest()
    submit(VersionStore(model), new_request("bootstrap"), dearer)
    expected, replaced = (Predictor(folder).predict(LATER[:1]) for folder in (tmp_path / "dearer", model))
    assert replaced.equals(expected) and not replaced.equals(Predictor(model, 1).predict(LATER[:1]))


@pytest.mark.parametrize("name", ["country", "customers.country"])
def test_a_value_that_only_a_lookup_has_can_be_erased(model, first_version, name):
    forget(VersionStore(model), {name: ["k7"]})
    customers = next(source for source in first_version.header.origin.schema.related if source.name == "customers")
    hashed = np.uint64(category_hashes(customers.schema, "country")["k7"])

    def arrays_with_it(version):
        return [key for key, array in version.arrays.items() if array.dtype == np.uint64 and (array == hashed).any()]

    assert arrays_with_it(first_version) and not arrays_with_it(VersionStore(model).latest())


def test_an_exported_model_predicts_later_events_from_the_rows_that_it_has(model):
    exported = _load_pyfunc(str(model)).predict(LATER.to_pandas())
    expected = Predictor(model).predict(LATER, related={"views": []})
    np.testing.assert_array_equal(exported["prediction"], expected["prediction"])


def test_a_table_longer_than_memory_gets_the_same_state(first_version, tmp_path):
    bootstrap(OFFERS[:OFFLINE], out=tmp_path, related=RELATED | {"views": EARLY_VIEWS}, memory_rows=2000, **SETTINGS)
    assert loss(Predictor(tmp_path).predict(LATER, related={"views": LATE_VIEWS})) < 0.55


def test_columns_adds_and_drops_a_source_of_a_running_model(tmp_path):
    bootstrap(OFFERS[:1000], out=tmp_path, categorical="customer", **SETTINGS)
    plain = OnlineModel(tmp_path).learn(OFFERS[1000:])[-1000:]
    model = OnlineModel(tmp_path)
    before = model.predict(OFFERS[1000:1010])
    with pytest.raises(DeepGBMError, match=r"'products'.*never matches"):
        model.change_columns(related={"products": RELATED["products"].with_columns(pl.col("id") + 10_000)})
    model.change_columns(related={name: RELATED[name] for name in ("views", "customers")})
    model.change_columns(related={"countries": RELATED["countries"]})
    np.testing.assert_allclose(model.predict(OFFERS[1000:1010])["prediction"], before["prediction"], atol=0.02)
    assert loss(model.learn(OFFERS[1000:])[-1000:]) < 0.85 * loss(plain)

    with pytest.raises(DeepGBMError, match=r"found by 'customers\.country'"):
        model.change_columns(drop="customers")
    model.change_columns(drop=["views"], rename={"customer": "buyer"})
    status = status_of(VersionStore(tmp_path))
    assert [source["name"] for source in status["related"]] == ["customers", "countries"]
    explained = model.predict(LATER.rename({"customer": "buyer"}), explain=True)
    assert explained["contribution_countries.wealth"].std() > 0.1


def test_the_commands_take_csv_files_with_other_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    OFFERS[:OFFLINE].write_csv("offers.csv")
    LATER.write_csv("later.csv")
    RELATED["views"].rename({"customer": "who", "at": "seen"}).write_csv("views.csv")
    RELATED["views"].rename({"customer": "who", "at": "seen"})[:OFFLINE].write_csv("early.csv")
    flags = ["--label", "bought", "--time", "at", "--trees", "12", "--distill-steps", "30", "--out", "model"]
    keys = "--related-key", "views=who:customer,product_id,seen:at"
    printed = deepgbm("bootstrap", "offers.csv", *flags, "--related", "views=early.csv", *keys).stdout
    assert "views by " in printed
    assert json.loads(deepgbm("status", "model", "--json").stdout)["related"][0]["kind"] == "activity"
    assert "--related views=TABLE" in refusal("predict", "model", "later.csv")
    assert "--related views=TABLE" in refusal("bootstrap", "offers.csv", *flags, "--replace")
    predicted = pl.read_csv(deepgbm("predict", "model", "later.csv", "--related", "views=views.csv").stdout.encode())
    assert loss(predicted) < 0.62


PRODUCTS = RELATED["products"].rename({"id": "product_id"})
PRICES = pl.concat([PRODUCTS.with_columns(at=START), PRODUCTS[:300].with_columns(at=START + timedelta(days=9))])


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (PRODUCTS.rename({"product_id": "product"}), {}, "shares no key.*--related-key other=product:product_id"),
        (PRODUCTS.with_columns(product_id=pl.format("p{}", "product_id")), {}, "holds text.*whole numbers.*same type"),
        (PRODUCTS.with_columns(pl.col("product_id").cast(str).str.zfill(3)), {}, "leading zeros.*same type"),
        (PRODUCTS.with_columns(pl.col("product_id") + 10_000), {}, "'product_id'.*never matches.*--related-key"),
        (pl.concat([PRODUCTS, PRODUCTS[7]]), {}, "lookup.*rows 8 and 1,501 both have product_id '7'; keep one"),
        (pl.concat([PRICES, PRICES[7]]), {}, "lookup.*rows 8 and 1,801.*at one time; keep one"),
        (PRODUCTS[:0], {}, "no rows"),
        (PRODUCTS, {"related_key": {"other": "sku"}}, "--related-key names the column 'sku'"),
        (PRODUCTS, {"related_key": {"other": "product_id:product"}}, "'product'.*nearest is 'product_id'"),
        (PRODUCTS, {"max_keys": 1000}, "1,500 keys.*--max-keys"),
        (RELATED["views"].rename({"at": "seen"}).drop("product_id"), {}, "--related-key other=seen:at"),
        (RELATED["views"], {"time": None, "event_time": "at"}, "give --time at"),
        (RELATED["views"], {"time": None}, "give --time at"),
    ],
)
def test_a_table_that_cannot_be_joined_is_refused_with_the_way_on(table, settings, message):
    with pytest.raises(DeepGBMError, match=f"the related table 'other': .*{message}"):
        Examined.of(OFFERS, SETTINGS | {"related": {"other": table}} | settings)


def test_a_lookup_with_dates_of_its_own_gets_a_warning_and_gives_their_age(caplog, tmp_path):
    launched = [START - timedelta(days=price) for price in PRODUCTS["price"]]
    products = PRODUCTS.select("product_id", launched=pl.Series(launched).dt.date().cast(str))
    bootstrap(OFFERS, out=tmp_path, related={"products": products}, **SETTINGS)
    assert "--related-key products=launched:at" in caplog.text
    assert "contribution_days since products.launched" in Predictor(tmp_path).predict(LATER[:5], explain=True).columns


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"related": ["views.csv"]}, "give NAME="),
        ({"related": ["a=x.csv", "a=y.csv"]}, "given twice"),
        ({"related": {"a": PRODUCTS}, "related_key": {"b": "id"}}, "names 'b', which no --related gives"),
        ({"related_key": {"b": "id"}}, "names 'b', which no --related gives"),
    ],
)
def test_bad_flags_are_refused(settings, message):
    with pytest.raises(DeepGBMError, match=message):
        Examined.of(OFFERS, SETTINGS | settings)
