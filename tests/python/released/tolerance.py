import pytest


def close_to(recorded):
    """Processors and libraries round differently. Losing the optimizer's state moves a loss far more."""
    return pytest.approx(recorded, rel=1e-4)
