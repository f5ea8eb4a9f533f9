import os
from unittest.mock import patch

import pytest
import torch


@pytest.fixture(autouse=True)
def _offline_on_one_thread(monkeypatch):
    """TRL would send usage data. Trainers also set variables for Accelerate."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1"):
        yield
    torch.set_num_threads(threads)
