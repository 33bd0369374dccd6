"""The type of a split's examples."""

from collections.abc import Sequence
from typing import Any

Examples = Sequence[Any]
"""The examples of a split: anything with a length and an index. Each task chooses what one example is."""
