import os
from unittest.mock import patch

import pytest

from tests.support.threads import one_thread  # noqa: F401


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """TRL would send usage data. Trainers also set variables for Accelerate."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1"):
        yield
