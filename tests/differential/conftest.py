import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Programs for one device run in the test's own process. Their tensors are so small that more threads only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
