import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_torch(monkeypatch):
    """No graph of an earlier test is left to be reported on, or to be reused."""
    torch.compiler.reset()
    torch.manual_seed(0)
    # pytest's log capture would make torch write out every graph, which is slow.
    monkeypatch.setattr(torch._logging._internal, "trace_log", logging.Logger("unheard"))
