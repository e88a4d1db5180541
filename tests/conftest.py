import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
pytest.register_assert_rewrite("tests.helpers")

settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=300, derandomize=False
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_configure(config):
    """Tests share one kernel cache, which is not the user's."""
    if "OPWELD_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="opweld-tests-", ignore_cleanup_errors=True)
        os.environ["OPWELD_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)
