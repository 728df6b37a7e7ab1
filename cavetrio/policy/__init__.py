"""Reads policies and compiles them to plans, without side effects. Runs in the host."""

from .language.loader import PRESETS, Policy, PolicySource, load_policy
from .language.problems import BadPolicy, Problem

__all__ = ["PRESETS", "BadPolicy", "Policy", "PolicySource", "Problem", "load_policy"]
