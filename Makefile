PYTHON ?= python3
PORT ?= 9092
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo unit test soak kafka

demo: .venv/product.installed
	.venv/bin/deepgbm demo

unit: .venv/dev.installed
	.venv/bin/pytest --numprocesses 2 --dist worksteal -m "not slow and not integration"

test: .venv/dev.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/pyright
	.venv/bin/pytest --numprocesses 2 --dist worksteal

soak: .venv/dev.installed
	.venv/bin/pytest --numprocesses 2 --dist worksteal -m slow

kafka:
	@exec $(PYTHON) scripts/local_kafka.py $(PORT)

.venv/dev.installed: EXTRAS = dev
.venv/%.installed: pyproject.toml constraints.txt
	@$(PYTHON) scripts/install.py $(EXTRAS)
	@touch $@
