import os
import re
import tempfile
from pathlib import Path

import pytest

from tests.processes import DRAW_CHARTS

# Set before any library is imported: tests touch no network, and one thread keeps forked ranks safe.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    PYTORCH_NVML_BASED_CUDA_CHECK="1",  # or asking whether there is a GPU would make CUDA unusable after a fork
)
# Compiled code outlasts a test run, which then takes a minute less.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{Path(__file__).parents[1]}/.pytest_cache/compiled")
_cache = tempfile.TemporaryDirectory(prefix="sftlib-tests-")
os.environ.update(SFTLIB_CACHE=f"{_cache.name}/sftlib", HF_DATASETS_CACHE=f"{_cache.name}/datasets")


@pytest.hookimpl(tryfirst=True)  # before -m chooses by the marks
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("long.txt").read_text().splitlines()
    is_long = re.compile("|".join(line for line in lines if not line.startswith("#"))).match
    for item in items:
        if is_long(item.name):
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="module")
def real_charts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(DRAW_CHARTS, "1")
        yield
