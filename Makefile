PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test test-all test-exhaustive lint docs soak package-check conformance conformance-vllm families-check kernel-report oldest-triton gpu-check gpu-tune nccl-check gpu-test

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[train,math,ray,trl,view,dev]'
	touch $@

# These are sized for a CPU, where trainer and server can share the machine.
demo test test-all test-exhaustive: export CUDA_VISIBLE_DEVICES :=

demo: install
	$(BIN)/rollout train --config configs/train.yaml --steps 10 \
		--output "$$(mktemp -d -t rollout-demo-XXXXXX)"
	$(BIN)/python examples/interrupt_and_update.py

PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: install
	$(PYTEST) -m 'not slow'

test-all: test
	$(PYTEST) -m 'slow and not exhaustive'

test-exhaustive: install
	$(PYTEST) -m exhaustive

soak: install
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m tests.soak

# Installs a wheel and a git URL into new environments, and runs the commands there.
package-check: install
	$(BIN)/python -m checks.package_check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Writes the reference from the source, and builds the manual into site/.
docs: install
	$(BIN)/python -m checks.manual.reference
	$(BIN)/mkdocs build

# The trainers' own clients, in environments of their own.
CLIENTS := checks/conformance
conformance: export GLOO_SOCKET_IFNAME := lo
conformance: export RAY_USAGE_STATS_ENABLED := 0
conformance: export WANDB_MODE := disabled
conformance: install conformance-vllm conformance-verl .venv-areal/.installed .venv-trainers/.installed
	.venv-areal/bin/python $(CLIENTS)/areal_client.py $(BIN)/rollout
	.venv-trainers/bin/python $(CLIENTS)/slime_and_miles.py $(BIN)/rollout

conformance-vllm: export PATH := $(CURDIR)/.venv-vllm/bin:$(PATH)
conformance-vllm: export CUDA_VISIBLE_DEVICES :=
conformance-vllm: .venv-vllm/.installed
	.venv-vllm/bin/python $(CLIENTS)/vllm_clients.py .venv-vllm/bin/rollout
	.venv-vllm/bin/python $(CLIENTS)/environments.py

.venv-vllm/.installed: $(CLIENTS)/vllm_requirements.txt $(CLIENTS)/vllm_packages.txt | install
	$(BIN)/python -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet $$(grep '^torch==' constraints.txt)
	.venv-vllm/bin/pip install --quiet --no-compile --editable '.[train,view]' --requirement $<
	.venv-vllm/bin/pip install --quiet --no-compile --no-deps --ignore-requires-python \
		--requirement $(word 2,$^)
	touch $@

.venv-trainers/.installed: $(CLIENTS)/trainers_requirements.txt $(CLIENTS)/trainers_packages.txt
	$(BIN)/python -m venv .venv-trainers
	.venv-trainers/bin/pip install --quiet --no-compile --requirement $<
	.venv-trainers/bin/pip install --quiet --no-compile --no-deps --requirement $(word 2,$^)
	touch $@

.venv-areal/.installed: $(CLIENTS)/areal_requirements.txt
	$(BIN)/python -m venv .venv-areal
	.venv-areal/bin/pip install --quiet $$(grep '^torch==' constraints.txt)
	.venv-areal/bin/pip install --quiet --requirement $<
	.venv-areal/bin/pip install --quiet --no-deps --ignore-requires-python areal==1.0.4 torchdata==0.11.0
	touch $@

# Ray listens on every interface, so verl's trainer gets a network of its own.
.PHONY: conformance-verl
conformance-verl: install .venv-verl/.installed
	unshare --map-root-user --net --pid --fork --kill-child --mount-proc sh -c \
		'ip link set lo up && .venv-verl/bin/python $(CLIENTS)/verl_trainer.py $(BIN)/python'

.venv-verl/.installed: $(CLIENTS)/verl_requirements.txt pyproject.toml
	$(BIN)/python -m venv .venv-verl
	.venv-verl/bin/pip install --quiet $$(grep '^torch==' constraints.txt)
	.venv-verl/bin/pip install --quiet --no-compile --requirement $<
	.venv-verl/bin/pip install --quiet --no-deps --editable .
	touch $@

families-check: install
	HF_HUB_OFFLINE=1 CUDA_VISIBLE_DEVICES= $(BIN)/python -m checks.releases
	HF_HUB_OFFLINE=1 CUDA_VISIBLE_DEVICES= $(BIN)/python -m checks.families

kernel-report: install
	$(BIN)/python -m checks.kernel_report

# Its compiler refuses some of what later ones take.
oldest-triton: install
	test -d .venv-triton || $(BIN)/pip install --quiet --no-deps --target .venv-triton triton==3.6.0
	PYTHONPATH=.venv-triton $(BIN)/python -m checks.kernel_report --chips 90 --allow-spills

# These use the environment as it is, since a GPU machine may have no network.
gpu-check:
	$(PYTHON) -m checks.gpu_check

gpu-tune:
	$(PYTHON) -m checks.gpu_tune

nccl-check:
	$(PYTHON) -m checks.nccl_check

gpu-test:
	$(PYTHON) -m pytest --numprocesses 8 --dist loadfile \
		tests/kernels/test_triton.py tests/test_api.py tests/models tests/engine/test_exact.py \
		tests/engine/scheduling/test_speculation.py tests/engine/execution/test_lora.py \
		tests/server/generate tests/server/weights tests/frontend/test_layouts.py \
		tests/trainer_bridge/test_sync.py tests/trainer_bridge/test_stream.py \
		tests/trainer_bridge/test_colocated.py tests/trainer_bridge/test_policy.py
