"""A copy of a model has the original's default consumer group."""

import shutil

import pytest

from scripts.harness import DEEPGBM
from support import answers, encoded, refusal, table


@pytest.mark.parametrize("command", [["run"], ["run", "--exactly-once"], ["score"]], ids=" ".join)
def test_a_copy_with_its_own_topic_is_refused_until_it_has_its_own_group(broker, spawn, model, tmp_path, command):
    copy = shutil.copytree(model, tmp_path / "copy")
    events, first, second = broker.topic(), broker.topic(), broker.topic()
    flags = *command, "--broker", broker.address, "--events", events

    def publishes(count, topic, directory, *more):
        process = spawn(*DEEPGBM, *flags, directory, "--predictions", topic, *more)
        process.wait_for(lambda: len(answers(broker, topic)) == count, "the predictions")
        assert process.stop() == 0

    broker.send(events, encoded(table(20)))
    publishes(20, first, model)
    line = refusal(*flags, copy, "--predictions", second)
    assert first in line and "--group of its own" in line
    if command == ["run"]:
        publishes(20, second, copy, "--group", second)
        broker.send(events, encoded(table(5)))
        publishes(5, broker.topic(), model)  # the original may change its topic
