"""Scores the checker: plants faults in graphs and kernels, and counts those that it finds."""

from .campaign import mutate
from .score import Score

__all__ = ["Score", "mutate"]
