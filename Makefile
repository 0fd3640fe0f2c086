PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
READY := $(VENV)/.installed
MINGPT := $(BIN)/python -m mingpt

# Paths and prompts reach the command through the environment, unexpanded, so that quotes,
# spaces and dollar signs in them stay text. PROMPT is also a shell's own variable.
unexport CONFIG MODEL PROMPT
export MINGPT_CONFIG := $(value CONFIG)
export MINGPT_MODEL := $(value MODEL)
export MINGPT_PROMPT := $(if $(filter command,$(origin PROMPT)),$(value PROMPT))
WITH_CONFIG = $${MINGPT_CONFIG:+"$$MINGPT_CONFIG"}
WITH_MODEL = $${MINGPT_MODEL:+"$$MINGPT_MODEL"}
WITH_PROMPT = $${MINGPT_PROMPT:+"--prompt=$$MINGPT_PROMPT"}
# make takes `trainer.max_iters=5` for a variable of its own, so such words are handed on.
KEYS := $(filter data.% model.% optimizer.% trainer.% sample.% seed name out_dir,$(.VARIABLES))
OVERRIDES = $(foreach key,$(KEYS),$(if $(filter command,$(origin $(key))),\
	'$(key)=$(subst ','\'',$(value $(key)))'))

.PHONY: help setup train resume sample tensorboard test test-all lint bench

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

setup: $(READY) ## Create .venv and install everything (the other targets do so when needed)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	@touch $@

train: $(READY) ## Train: CONFIG=configs/names.yaml ARGS="trainer.max_iters=500"
	@exec $(MINGPT) train $(WITH_CONFIG) $(OVERRIDES) $(ARGS)

resume: $(READY) ## Carry on with the newest run, or with MODEL=runs/names/1
	@exec $(MINGPT) resume $(WITH_MODEL) $(OVERRIDES) $(ARGS)

sample: $(READY) ## Write text: PROMPT="ROMEO:" MODEL=runs/shakespeare_char ARGS="--top-k 10"
	@exec $(MINGPT) sample $(WITH_MODEL) $(WITH_PROMPT) $(ARGS)

tensorboard: $(READY) ## Show the curves of all runs at http://localhost:6006
	$(BIN)/tensorboard --logdir runs $(ARGS)

test: $(READY) ## Run the quick tests, which need no network
	$(BIN)/python -m pytest -n 2 -m "not hub and not slow" $(ARGS)
	@echo "Left to make test-all: real GPT-2, torchrun, the browser, crashes and the docs."

test-all: $(READY) ## Run every test: also real GPT-2, torchrun, the browser and the docs
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(READY) ## Run ruff on all code and strict mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY) ## Time mingpt beside its peers: ARGS="--nanogpt PATH --mingpt PATH --makemore PATH"
	$(BIN)/python -m scripts.bench $(ARGS)
