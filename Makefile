PYTHON ?= python3
PORT ?= 9092
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH):$(CURDIR)/.tools/kubernetes/bin

.PHONY: demo unit test soak kafka kubernetes-tools

demo: .venv/product.installed
	.venv/bin/deepgbm demo

unit: .venv/dev.installed
	.venv/bin/pytest --numprocesses 2 --dist worksteal -m "not slow and not integration"

test: .venv/dev.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/pyright
	.venv/bin/pytest --numprocesses 2 --dist worksteal

soak: .venv/dev.installed kubernetes-tools
	.venv/bin/pytest --numprocesses 2 --dist worksteal -m slow

# Without micromamba, the test that needs them skips.
kubernetes-tools:
	@if ! command -v kube-apiserver >/dev/null && command -v micromamba >/dev/null; then \
		micromamba create -y -p "$(CURDIR)/.tools/kubernetes" -c conda-forge kubernetes-server kubernetes-client etcd; \
	fi

kafka:
	@exec $(PYTHON) scripts/local_kafka.py $(PORT)

.venv/dev.installed: EXTRAS = dev
.venv/%.installed: pyproject.toml constraints.txt
	@$(PYTHON) scripts/install.py $(EXTRAS)
	@touch $@
