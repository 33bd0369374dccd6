"""Gives the simulated GPU to a new interpreter that a test has started, at the moment that it imports torch."""

import sys
from pathlib import Path

import wrapt


@wrapt.when_imported("torch")
def _simulate(torch):
    sys.path.append(str(Path(__file__).parents[4]))
    from tests.support.gpu import simulate_for_good

    simulate_for_good()
