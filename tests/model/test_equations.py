"""Each equation against values that are worked out another way."""

import itertools
import math

import lightgbm
import numpy as np
import pytest
import torch

from deepgbm.bootstrap.distillation import fit_encoding
from deepgbm.bootstrap.groups import group_trees
from deepgbm.bootstrap.leaf_embedding import LeafEmbedding
from deepgbm.bootstrap.workers import Workers
from deepgbm.model import scores
from deepgbm.model.blueprint import Blueprint
from deepgbm.model.data.schema import Rows, Schema
from deepgbm.model.examples import Examples
from deepgbm.model.features.decoding import RowDecoder
from deepgbm.model.features.encoder import TrainingBatch
from deepgbm.model.features.layout import Layout
from deepgbm.model.features.statistics import LabelStatistics
from deepgbm.model.losses import loss_for
from deepgbm.model.network.catnn import CatNN
from deepgbm.model.network.deepgbm import DeepGBM, embedding_loss, offline_loss, task_loss
from deepgbm.model.network.descent import Descent, adamw, step_rows
from deepgbm.model.network.gbdt2nn import GBDT2NN, InputEncoding
from deepgbm.model.network.student import Student, embedding_table
from deepgbm.model.parts.forest import Forest
from deepgbm.model.parts.linear import Linear
from deepgbm.model.parts.part import Encoded
from deepgbm.model.parts.trees import Teacher
from deepgbm.model.settings import ModelSettings
from deepgbm.model.stacker import Stacker
from deepgbm.model.task import Task

SETTINGS = ModelSettings(group_features=3, group_layers=(5, 4), leaf_embedding_size=2, input_pieces=3, deep_layers=(6,))
TASKS = [Task("binary"), Task("regression"), Task("multiclass", 3)]


@pytest.fixture
def random():
    torch.manual_seed(0)
    return np.random.default_rng(0)


def boosted(random, classes=1, rounds=10):
    dense = random.normal(size=(600, 4)).astype(np.float32)
    signal = 3 * dense[:, 2] + dense[:, 0]
    dense[::7, 0] = np.nan
    objective = {"objective": "multiclass", "num_class": classes} if classes > 1 else {}
    labels = np.digitize(signal, [-1, 1]) if classes > 1 else signal
    booster = lightgbm.train({"verbosity": -1, "num_leaves": 8} | objective, lightgbm.Dataset(dense, labels), rounds)
    return booster, Forest.from_lightgbm(booster.model_to_string(), classes), dense


@pytest.mark.parametrize("classes", [1, 3])
def test_forest_scores_as_lightgbm_does(random, classes):
    booster, forest, dense = boosted(random, classes)
    dense[::5, 2] = np.nan  # a feature that had no missing value in training
    np.testing.assert_allclose(forest.scores(dense), booster.predict(dense, raw_score=True).reshape(600, -1), 1e-9)


@pytest.mark.parametrize(("classes", "rounds", "asked"), [(1, 10, 4), (1, 2, 5), (3, 5, 4)])
def test_groups_are_even_never_empty_and_of_one_class(random, classes, rounds, asked):
    booster, forest, _ = boosted(random, classes, rounds)
    groups = group_trees(forest, asked, 4, 2)
    sizes = np.bincount(groups.of_tree, minlength=len(groups))
    assert 1 <= sizes.min() <= sizes.max() <= math.ceil(booster.num_trees() / len(groups))
    assert groups.outputs[groups.of_tree].tolist() == [tree % classes for tree in range(booster.num_trees())]
    assert groups.features[0].tolist() == [2, 0]


def test_leaf_embedding_is_a_layer_over_one_hot_leaves_that_fits_the_leaf_values(random):
    booster, forest, dense = boosted(random)
    groups = group_trees(forest, 2, 4, 4)
    embedding = LeafEmbedding(forest, groups, 4)
    embedding.fit(dense, [dense] * 200, Workers(torch.device("cpu")))
    one_hot = np.eye(len(forest.values))[forest.leaves(dense)[groups.of_tree == 1]].sum(axis=0)
    np.testing.assert_allclose(embedding.targets(dense)[1], one_hot @ embedding.rows.numpy(), atol=1e-5)
    total = embedding.readout(embedding.targets(dense)).sum(dim=0).numpy()
    assert scores.r_squared(total, booster.predict(dense)[:, None]) > 0.99


def test_fm_is_the_plain_double_sum(random):
    network = CatNN(5, 3, 1, SETTINGS)
    network.bias.data.fill_(0.5)
    linear, vectors = torch.randn(1, 5, 1), torch.randn(1, 5, 4)
    pairs = sum(a @ b for a, b in itertools.combinations(vectors[0], 2))
    assert network.fm(linear, vectors).item() == pytest.approx(float(0.5 + linear.sum() + pairs), abs=1e-5)


def test_piecewise_encoding_by_hand():
    encoding = InputEncoding(1, 2)
    fit_encoding(encoding, np.array([[0], [2], [10]], np.float32), 2)
    encoded = encoding(torch.tensor([[1.0], [8.0], [1e9], [math.nan]]), torch.tensor([[0]]))[0]
    assert encoded.tolist() == [[0, -1, 0], [1, 0.5, 0], [1, 1, 0], [0, 0, 1]]


def network_for(task, dense, deep_features=True):
    gbdt2nn = GBDT2NN(4, 3, task.outputs, SETTINGS)
    fit_encoding(gbdt2nn.encoding, dense, SETTINGS.input_pieces)
    gbdt2nn.feature_index.copy_(torch.tensor([[0, 1, 2], [3, 1, 0], [2, 3, 1]]))
    gbdt2nn.group_outputs[range(3), np.arange(3) % task.outputs] = 1
    catnn = CatNN(2, 4, task.outputs, SETTINGS.model_copy(update={"deep_features": deep_features}))
    if deep_features:
        fit_encoding(catnn.encoding, dense, 0)
    network = DeepGBM(gbdt2nn, catnn)
    for parameter in network.parameters():
        parameter.data.normal_(0, 0.5)
    return network


@torch.no_grad()
def test_deepgbm_is_the_weighted_sum_of_groups_fm_and_deep(random):
    dense, looked_up = torch.randn(9, 4), torch.randn(9, 2, 5)
    network = network_for(TASKS[0], dense.numpy())
    trees, catnn = network.gbdt2nn, network.catnn

    def through(layers, group, hidden):
        for layer in layers:
            output = hidden @ layer.weight[group] + layer.bias[group]
            hidden = output.clamp(min=0)
        return output

    inputs = [trees.encoding(dense, trees.feature_index[[group]])[0] for group in range(3)]
    y_trees = sum(through([trees.readout], j, through(trees.layers, j, inputs[j])) for j in range(3))
    first, second = looked_up[:, 0], looked_up[:, 1]
    y_fm = catnn.bias + first[:, :1] + second[:, :1] + (first[:, 1:] * second[:, 1:]).sum(1, keepdim=True)
    standardised = (dense - dense.mean(0)) / dense.std(0, correction=0)
    none_missing = torch.zeros_like(dense)
    y_deep = through(catnn.deep, 0, torch.cat([first[:, 1:], second[:, 1:], standardised, none_missing], 1))
    expected = network.w1 * y_trees + network.w2 * (y_fm + y_deep)
    np.testing.assert_allclose(network(dense, looked_up)[0], expected, atol=1e-5)


def test_losses_by_hand():
    t = torch.tensor
    binary = task_loss(loss_for("binary"), t([[0.0], [math.log(3)]]), t([[1.0], [0.0]]), t([1.0, 2.0]))
    assert binary.item() == pytest.approx(math.log(2) + 2 * math.log(4))
    assert task_loss(loss_for("regression"), t([[1.0]]), t([[4.0]]), t([1.0])).item() == 9
    multiclass = task_loss(loss_for("multiclass"), t([[0.0, math.log(2), 0.0]]), t([[0.0, 1.0, 0.0]]), t([1.0]))
    assert multiclass.item() == pytest.approx(math.log(2))
    assert embedding_loss(t([[[1.0, 3.0]], [[0.0, 2.0]]]), torch.zeros(2, 1, 2)).item() == 5 + 2
    assert offline_loss(t(2.0), t(7.0), alpha=3, beta=0.5).item() == 9.5


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
@pytest.mark.parametrize("deep_features", [True, False])
def test_an_online_step_follows_autograd_on_the_task_loss_alone(random, task, deep_features):
    dense = random.normal(size=(16, 4)).astype(np.float32)
    dense[0, 1] = np.nan
    network, slots = network_for(task, dense, deep_features), random.integers(5, size=(16, 2))
    rows = torch.randn(7, task.outputs + 4, requires_grad=True)
    targets, weights = (
        task.targets(
            Rows(
                numbers=np.zeros((16, 0)),
                categories=np.zeros((16, 0)),
                labels=random.integers(2, size=16).astype(float),
            )
        ),
        random.random(16).astype(np.float32),
    )
    expected = network(torch.from_numpy(dense), rows[slots])[0]
    (task_loss(task.loss, expected, torch.from_numpy(targets), torch.from_numpy(weights)) / 16).backward()

    student, embeddings = Student(task, network.export()), embedding_table(rows.detach().numpy())
    forward = student.forward(dense, embeddings, slots)
    np.testing.assert_allclose(forward.scores, expected.detach(), atol=1e-4)
    assert student.step(student.backward(forward, targets, weights), embeddings, slots, Descent("sgd", 0.1), 1.0)
    for name, parameter in network.named_parameters():
        np.testing.assert_allclose(student.weights[name], (parameter - 0.1 * parameter.grad).detach(), 1e-4, 1e-4)
    np.testing.assert_allclose(embeddings[:, : rows.shape[1]], (rows - 0.1 * rows.grad).detach(), 1e-4, 1e-4)


def test_replay_predicts_with_the_moving_average_of_weights_that_follow_plain_descent(random):
    task = TASKS[0]
    dense = random.normal(size=(16, 4)).astype(np.float32)
    examples = Examples(dense, random.integers(2, size=(16, 1)).astype(np.float32), np.ones(16))
    slots = random.integers(5, size=(16, 2))
    state = network_for(task, dense).export()
    plain, averaged = Student(task, state), Student(task, state)
    plain_table, averaged_table = (embedding_table(np.full((5, 5), 0.1)) for _ in range(2))
    descent = Descent("sgd", 0.05)
    average = {name: weight.astype(float) for name, weight in plain.weights.items()}
    for _ in range(20):
        averaged.replay(examples, averaged_table, slots, descent)
        row_gradients = plain.backward(plain.forward(dense, plain_table, slots), examples.targets, examples.weights)
        plain.step(row_gradients, plain_table, slots, descent)
        for name, weight in plain.weights.items():
            average[name] += (weight - average[name]) / 100
    assert abs(average["w2"] - state["weights.w2"]) > 1e-3
    for name, weight in averaged.weights.items():
        np.testing.assert_allclose(weight, average[name], atol=1e-4)


def test_adamw_steps_as_torch_does(random):
    ours, (mean, square) = np.ones(6, np.float32), np.zeros((2, 6), np.float32)
    theirs = torch.ones(6, requires_grad=True)
    optimizer = torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.01)
    for step in range(1, 6):
        theirs.grad = torch.randn(6)
        optimizer.step()
        adamw(ours, theirs.grad.numpy(), mean, square, float(step), 0.1, 0.01)
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-6)


def test_an_update_touches_only_its_own_rows():
    embeddings = embedding_table(np.ones((4, 2)))
    step_rows(embeddings, np.array([2, 2]), np.array([[1, -3], [1, 1]], np.float32), True, 0.1, 0.0)
    np.testing.assert_allclose(embeddings[:, :2], [[1, 1], [1, 1], [0.9, 1.1], [1, 1]], 1e-6)
    assert not embeddings[[0, 1, 3], 2:].any()


def test_rate_schedules():
    assert Descent("sgd", 0.5).rate(1000) == 0.5
    assert [Descent("sgd", 6, "inverse-time", 2, 3).rate(step) for step in (0, 1, 6)] == [2, 1.2, 0.4]


def test_label_statistics_halve_with_their_half_life():
    statistics = LabelStatistics(Task("binary"), ModelSettings(half_lives=(100,)))
    counts, slots = np.zeros((2, statistics.width)), np.repeat([[0], [1]], 10, axis=0)
    statistics.add(counts, slots, np.repeat([[1], [-1]], 10, axis=0).astype(np.float32), np.ones(20), 20)
    # Ten labels of 1 and a prior of ten events: 0 for the long run, and the long run's mean for the recent one.
    assert statistics.read(counts, slots[:1], 20)[0].tolist() == [0.5, 0.5, (10 + 5) / 20, 0]
    assert statistics.read(counts, slots[:1], 120)[0, 2] == pytest.approx((5 + 5) / 15)


@pytest.mark.parametrize(("outputs", "owners"), [(1, [0, 0, 0, -1]), (3, [0] * 7)])
def test_the_streams_level_is_a_feature_only_with_one_output(outputs, owners):
    statistics = LabelStatistics(
        Task("multiclass" if outputs > 1 else "binary", outputs), ModelSettings(half_lives=(100,))
    )
    features = statistics.read(np.zeros((1, statistics.width)), np.zeros((5, 1), np.int64), 0)
    assert [0 if feature.column else -1 for feature in statistics.features(["a"])] == owners
    assert features.shape == (5, len(owners))


def test_the_linear_parts_first_step_is_a_kalman_update():
    blueprint = Blueprint(Schema(task="regression", label="y", numeric=("x",)), SETTINGS, Task("regression"))
    rows = RowDecoder(blueprint.schema).blank(1)
    layout = Layout.fit(blueprint, rows)
    linear, encoded = (
        Linear.start(blueprint, layout, {"x": 1}, None),
        Encoded(rows, rows.numbers, slots := layout.slots(rows), layout.keys(rows, slots), 0),
    )
    linear.learn(
        TrainingBatch(rows, encoded.slots, np.ones((1, 1), np.float32), np.ones(1), 0), linear.prepare(encoded)
    )
    # The prior variances are 2 and 0.3 for the slot, and 2 and 0.2 for the bias. The noise's is 1.
    learned = linear.scores(encoded, linear.prepare(encoded))
    np.testing.assert_allclose(learned[0, :, 0], np.array([4, 0.3, 0.2]) / 5.5)


def test_leaves_move_by_an_adagrad_step(random):
    _, forest, dense = boosted(random)
    teacher, leaves = Teacher(forest, Task("regression")), forest.leaves(dense[:1])
    teacher.learn(leaves, (forest.scores(dense[:1]) + 2).astype(np.float32), np.ones(1))
    assert teacher.scores(leaves)[0, 2, 0] == pytest.approx(10 * 0.01 * 2 / math.sqrt(1 + 2**2), 1e-5)


def test_the_mix_finds_the_weights_that_made_the_labels(random):
    stacker = Stacker.start(Task("binary"), np.array([0.5, 0.5]))
    for _ in range(100):
        parts = random.normal(size=(256, 2, 1)).astype(np.float32)
        labels = random.random(256) < 1 / (1 + np.exp(-parts[:, :, 0] @ [1.5, -0.5]))
        stacker.learn(parts, labels[:, None].astype(np.float32), np.ones(256))
    np.testing.assert_allclose(stacker.weights, [1.5, -0.5], atol=0.08)


def test_scores_by_hand():
    predictions, labels = np.array([[0.9], [0.8], [0.8], [0.1]]), np.array([1.0, 0, 1, 0])
    log_loss = -math.log(0.9 * 0.2 * 0.8 * 0.9) / 4
    expected = {"log_loss": log_loss, "auc": 3.5 / 4, "pr_auc": (1 + 2 / 3) / 2}
    assert scores.score(loss_for("binary"), predictions, labels) == pytest.approx(expected)
    assert scores.score(loss_for("binary"), predictions, np.ones(4)).keys() == {"log_loss"}
    assert scores.score(loss_for("regression"), np.array([[1.0], [5.0]]), np.ones(2), np.array([3.0, 1.0])) == {
        "rmse": 2
    }
