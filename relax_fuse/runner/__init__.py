"""Compiles a module and runs it, or writes it as a library."""

from .pipelines import OUR_PIPELINES, PIPELINES, resolve_pipeline
from .program import Program, build, join_world, run

__all__ = [
    "OUR_PIPELINES",
    "PIPELINES",
    "Program",
    "build",
    "join_world",
    "resolve_pipeline",
    "run",
]
