"""A fixture for the folders that test tiny models."""

import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """On models this small, threads mostly wait for each other, and for long on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
