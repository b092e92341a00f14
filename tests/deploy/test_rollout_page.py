"""Runs the commands of docs/rollout.md in their order, with simulated callers in between."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from scripts.harness import DEEPGBM, get, post
from scripts.local_kafka import free_port
from support import ITEMS, deepgbm, progress, shown_items

PAGE = (Path(__file__).parents[2] / "docs/rollout.md").read_text()
QUICK = (
    "trees = 12\nrefit-trees = 8\ndistill-steps = 30\nlateness = 0.2\nbatch-wait = 0.1\nversion-every-seconds = 0.5\n"
)
OWN_ORDER = ITEMS[::-1]  # which puts first an item that no segment likes


class Reader:
    """Follows the page, a block of commands at a time. A service that is started again replaces the earlier one."""

    def __init__(self, broker, spawn):
        self._broker, self._spawn = broker, spawn
        self.blocks = iter(re.findall(r"```sh\n(.+?)```", PAGE, re.DOTALL))
        self._port, self._clicks = free_port(), broker.topic()
        self.swaps = {"8080": str(self._port), "5m": "5s"}
        self._services, self._random, self._requests = {}, np.random.default_rng(0), 0
        [settings] = re.findall(r"```toml\n(.+?)```", PAGE, re.DOTALL)
        for theirs, ours in {"HOST:PORT": broker.address, "results": broker.topic(), "clicks": self._clicks}.items():
            settings = settings.replace(f'"{theirs}"', f'"{ours}"')
        Path("settings.toml").write_text(settings + QUICK)

    def run_block(self):
        printed, env = "", {"DEEPGBM_CONFIG": "settings.toml"}
        for line in next(self.blocks).splitlines():
            program, *words = (self.swaps.get(word, word) for word in shlex.split(line))
            assert program == "deepgbm"
            if words[-1] != "&":
                printed += deepgbm(*words, env=env).stdout
                continue
            if earlier := self._services.get((words[0], words[1])):
                assert earlier.stop() == 0, earlier.log
            service = self._services[words[0], words[1]] = self._spawn(*DEEPGBM, *words[:-1], env=env)
            if words[0] == "serve":
                service.wait_for(lambda: get(self._port, "/readyz")[0] == 200, "the server")
            else:
                service.wait_for_log("learning from")
        return printed

    def search(self, count):
        """Make requests, and wait until their outcomes are learned. Returns the control group's share."""
        numbers = range(self._requests, self._requests + count)
        self._requests += count
        asked = [{"id": n, "segment": f"s{n % 3}", "candidates": OWN_ORDER} for n in numbers]
        status, body = post(self._port, "/choose", json.dumps(asked).encode())
        assert status == 200, body
        answers, clicks = json.loads(body), []
        for answer in answers:
            [chosen] = answer["chosen"]
            is_liked = OWN_ORDER[chosen["index"]]["item"] == f"i{answer['id'] % 3}"
            if self._random.random() < (0.7 if is_liked else 0.2):
                clicks.append(json.dumps({"id": chosen["id"], "clicked": 1}).encode())
        self._broker.send(self._clicks, clicks)
        self.wait_until_learned("shop-model", self._requests)
        return np.mean([answer["group"] == "control" for answer in answers])

    def wait_until_learned(self, directory, count):
        learner = self._services["run", directory]
        learner.wait_for(lambda: progress(directory).outcomes.get("learned") == count, "the outcomes")


@pytest.mark.slow
def test_the_page_leads_from_a_backtest_to_the_switch_and_back(broker, spawn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("shown", "newer")):
        shown_items(4000, seed).rename({"label": "clicked"}).write_parquet(f"{name}.parquet")
    reader = Reader(broker, spawn)

    assert "Saved version 1" in reader.run_block() and Path("report.html").exists()
    reader.run_block()
    assert reader.search(200) == 1
    status = reader.run_block()
    assert re.search(r"Label join +working", status) and re.search(r"Dead letters +none", status)
    assert "Uplift" not in status

    for share in (0.9, 0.5):
        reader.run_block()
        assert reader.search(500) == pytest.approx(share, abs=0.06)
    assert re.search(r"Uplift +the model is better", reader.run_block())

    reader.run_block()
    reader.run_block()
    assert reader.search(400) == pytest.approx(0.05, abs=0.04)
    reader.wait_until_learned("challenger", 400)
    printed = reader.run_block()
    assert printed.count("on 400 events") == 2
    [reader.swaps["VERSION"]] = re.findall(r"(\d+)` undoes it", printed)

    assert f"it has the model of version {reader.swaps['VERSION']}" in reader.run_block()
    reader.run_block()
    assert reader.search(100) == 1
    assert next(reader.blocks, None) is None
