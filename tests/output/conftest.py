import gc

import pytest


@pytest.fixture(autouse=True)
def freeze_existing_objects():
    """Trainer runs a full garbage collection in each `train` call, which takes longer than these short runs."""
    gc.freeze()
    yield
    gc.unfreeze()
