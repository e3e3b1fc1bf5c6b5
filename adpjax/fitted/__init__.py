"""Solvers that fit a function where states cannot be enumerated."""

from adpjax.fitted.fit import Fit
from adpjax.fitted.health import History
from adpjax.fitted.linear import Linear
from adpjax.fitted.networks import MLP, ConvNet
from adpjax.fitted.q_evaluation import EvaluationFit, fitted_q_evaluation
from adpjax.fitted.q_iteration import QFit, fitted_q_iteration
from adpjax.fitted.seeds import summarize
from adpjax.fitted.settings import Settings
from adpjax.fitted.storage import load
from adpjax.fitted.transitions import Transitions, collect
from adpjax.fitted.value_iteration import ValueFit, fitted_value_iteration

__all__ = [
    "MLP",
    "ConvNet",
    "EvaluationFit",
    "Fit",
    "History",
    "Linear",
    "QFit",
    "Settings",
    "Transitions",
    "ValueFit",
    "collect",
    "fitted_q_evaluation",
    "fitted_q_iteration",
    "fitted_value_iteration",
    "load",
    "summarize",
]
