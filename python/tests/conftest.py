"""Runs each test that takes `device` on the emulator and on a GPU."""

import logging
import os

import pytest
import torch


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        if os.environ.get("FERROFLASH_REQUIRE_GPU"):
            pytest.fail("FERROFLASH_REQUIRE_GPU is set, but PyTorch sees no GPU")
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches(caplog):
    """Gives the number of passes that have run on our kernels."""
    caplog.set_level(logging.DEBUG, "ferroflash")
    return lambda: sum(record.name == "ferroflash" and "out [" in record.getMessage() for record in caplog.records)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore::ferroflash.EmulatorWarning")
