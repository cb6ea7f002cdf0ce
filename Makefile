PYTHON ?= python3
BIN := .venv/bin
INPUTS := pyproject.toml $(wildcard requirements/*.txt)

.PHONY: install demo lab check test lint test-next test-old test-releases bench bench-clock notebooks schema

install: .venv/installed

demo: install
	mkdir -p build
	$(BIN)/shardplan plan examples/mlperf_dlrm_dcnv2.csv --hardware a100-80gb --world-size 8 \
		--batch-size 8192 --optimizer adagrad --output build/mlperf-8xa100.json
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		examples/train_dlrm.py build/dlrm-small.json

# Served from the root, or the notebooks' links to the docs would lead outside the server.
lab: install
	$(BIN)/pip install --quiet --editable ".[lab]"
	$(BIN)/jupyter lab --notebook-dir=. notebooks/1_first_plan.ipynb

# Leaves out the tests that start ranks or kernels, or search at length.
check: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m "not slow"

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that touch torchrec, on its newer release. The environment takes about 6 GB.
test-next: .venv-next/installed
	.venv-next/bin/pytest tests/runtime tests/cost

# Trains on torchrec 1.5, with the torch and FBGEMM of its time. It takes about 7 GB.
test-old: .venv-old/installed
	OMP_NUM_THREADS=1 .venv-old/bin/pytest --numprocesses 2 \
		tests/runtime/test_release.py tests/runtime/test_training.py tests/runtime/test_shard.py

# Plans with each older torchrec, laid over the usual torch and FBGEMM. About 2 minutes.
test-releases: install
	set -e; for release in 1.0.0 1.1.0 1.2.0 1.3.0 1.4.0 1.5.0 1.6.1 1.7.0; do \
		folder=build/torchrec-$$release; \
		test -d $$folder || $(BIN)/pip install --quiet --no-deps --target $$folder torchrec==$$release; \
		PYTHONPATH=$$folder OMP_NUM_THREADS=1 $(BIN)/pytest --quiet -rf \
			tests/runtime/test_release.py tests/audit/test_logged.py; \
	done

# About 12 minutes, nearly all of it in torchrec's planner. Keep the machine otherwise idle.
bench: install
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.compare

notebooks: install
	rm -rf notebooks/build
	OMP_NUM_THREADS=1 $(BIN)/python notebooks/execute.py notebooks/*.ipynb

# About 9 minutes, calibration included. Keep the machine otherwise idle.
bench-clock: install
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.clock

schema: install
	$(BIN)/python -c "import json; from planner.io.plan_json import json_schema; \
		print(json.dumps(json_schema(), indent=2))" > planner/plan.schema.json
	$(BIN)/python -c "import json; from planner.io.job_schema import json_schema; \
		print(json.dumps(json_schema(), indent=2))" > planner/job.schema.json

# torchrec asks for the CUDA build of FBGEMM, which would overwrite the CPU build: hence --no-deps.
define environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $(1) --editable ".[dev]"
	$(@D)/bin/pip install --quiet --no-deps torchrec==$(2)
	touch $@
endef

.venv/installed: $(INPUTS)
	$(call environment,requirements/cpu.txt,1.8.0)

.venv-next/installed: $(INPUTS)
	$(call environment,requirements/cpu-next.txt,1.9.2)

.venv-old/installed: $(INPUTS)
	$(call environment,requirements/cpu-old.txt,1.5.0)
