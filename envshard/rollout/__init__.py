"""The trainer's side: collect batches from any vector env, and evaluate a policy on a pool."""

from envshard.rollout.batch import Batch
from envshard.rollout.collector import Collector
from envshard.rollout.evaluator import EvalResult, Evaluator
from envshard.rollout.views import View

__all__ = ["Batch", "Collector", "EvalResult", "Evaluator", "View"]
