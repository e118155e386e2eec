PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
# The speed benchmark reads GSM8K from this file if it is there, and from the hub if not.
GSM8K ?= $(wildcard ../shared/data/gsm8k/train.parquet)
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: demo samples test lint docs test-compat test-peers test-newest-trl test-vllm test-faults test-long test-readme \
	test-cuda-sim test-gpu test-families .venv .venv-peers bench-speed bench-end-to-end bench-kinds bench-quickstart

demo: .venv
	$(BIN)/autotune sweep search_spaces/quickstart.yaml

test: .venv
	$(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv
	$(BIN)/python -m docs.generate

# Trains two small studies, for studies/example, reports/sample.html and docs/report.png.
samples: .venv
	$(BIN)/python -m benchmarks.report.sample

test-compat: .venv
	$(BIN)/pytest -q tests/compat/test_*.py $(ARGS)

test-peers: .venv-peers test-newest-trl
	$(PEERS)/python -m pytest -q tests/peers/test_*.py $(ARGS)

# A small environment that sees ours, and hides its TRL behind whichever is newest today.
test-newest-trl: .venv
	$(PYTHON) -m venv .venv-trl
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$(.venv-trl/bin/python $(SITE))/ours.pth"
	.venv-trl/bin/pip install -q --upgrade trl
	.venv-trl/bin/python -m pytest -q tests/peers/test_trl*.py tests/drivers -k trl $(ARGS)

# As above, once with the oldest transformers and peft that pyproject.toml allows, and once with today's.
test-families: test-families-lowest test-families-highest
test-families-lowest: VERSIONS = $(shell sed -nE 's/^  "(transformers|peft)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
test-families-highest: VERSIONS = $(shell sed -nE 's/^  ("(transformers|peft)>=.*"),/\1/p' pyproject.toml)
test-families-%: .venv
	$(PYTHON) -m venv .venv-$*
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$(.venv-$*/bin/python $(SITE))/ours.pth"
	.venv-$*/bin/pip install -q --upgrade $(VERSIONS)
	EVERY_FAMILY=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-$*/bin/python -m pytest -q tests/models/test_export.py $(ARGS)

test-cuda-sim: .venv
	$(BIN)/pytest -q -p tests.cuda_sim.plugin tests/cuda_sim/test_*.py tests/gpu/test_*.py \
		@tests/cuda_sim/borrowed.txt $(ARGS)

test-gpu: .venv
	$(BIN)/pytest -q tests/gpu/test_*.py $(ARGS)

test-vllm: .venv
	bash tests/vllm/install.sh
	.venv-vllm/bin/python -m pytest -q tests/vllm/test_*.py $(ARGS)

test-faults: .venv
	$(BIN)/pytest -q tests/long/test_faults.py $(ARGS)

test-readme: .venv
	$(BIN)/pytest -q tests/long/test_readme.py $(ARGS)

test-long: .venv
	$(BIN)/pytest -q tests/long/test_*.py $(ARGS)

bench-speed: .venv-peers
	$(BIN)/python -m benchmarks.speed $(if $(GSM8K),--gsm8k $(GSM8K)) $(ARGS)

bench-end-to-end: .venv-peers
	$(PEERS)/python -m benchmarks.end_to_end

bench-kinds: .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[bench]'
	$(BIN)/python -m benchmarks.kinds $(ARGS)

bench-quickstart: .venv
	$(BIN)/python -m benchmarks.quickstart $(if $(GSM8K),--gsm8k $(GSM8K)) $(ARGS)

bench-%: .venv
	$(BIN)/python -m benchmarks.$* $(ARGS)

.venv: .venv/installed
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

# The peers get an environment of their own that also sees ours, so both run on one torch.
.venv-peers: .venv-peers/installed
.venv-peers/installed: tests/peers/requirements.txt | .venv/installed
	$(PYTHON) -m venv .venv-peers
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(PEERS)/python $(SITE))/ours.pth"
	$(PEERS)/pip install -q -r tests/peers/requirements.txt
	$(PEERS)/pip install -q --no-deps verl==0.9.1
	touch $@
