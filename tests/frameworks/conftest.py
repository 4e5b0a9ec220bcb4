"""`make test-frameworks`. These tests share the helpers and the fixtures of tests/python."""

import os

from conftest import command, device, pytest_collection_modifyitems, pytest_runtest_setup  # noqa: F401

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline")
