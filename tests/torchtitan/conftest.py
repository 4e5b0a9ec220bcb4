"""scripts/test-torchtitan.sh runs these tests. Only the fork server imports torchtitan, which is slow."""

import forked
from conftest import pytest_collection_modifyitems, pytest_runtest_setup  # noqa: F401

forked._PRELOADED.clear()  # Nothing here needs transformers.
forked.preload("titan_jobs")
