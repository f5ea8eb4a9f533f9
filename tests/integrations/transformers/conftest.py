import pytest
import torch

from tests.support.attending import calls  # noqa: F401


@pytest.fixture(autouse=True)
def _one_thread():
    """On models this small, threads mostly wait for each other, and for long on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
