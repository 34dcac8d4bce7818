PYTHON ?= python3

.PHONY: install test demo lint

install: .venv/installed

test: .venv/installed
	.venv/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal

demo: .venv/installed
	.venv/bin/python train_ssr2.py --preset small --dataset digits

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv/installed: requirements.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install $(PIP_FLAGS) -r requirements.txt hatchling hypothesis mypy open_clip_torch playwright pytest pytest-xdist ruff tensorboard
	touch $@
