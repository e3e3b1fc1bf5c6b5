"""Pictures of solutions and fits. Each function takes Matplotlib axes as `ax`, and returns them."""

from adpjax.plot._canvas import save
from adpjax.plot._curves import convergence, learning
from adpjax.plot._grid import grid
from adpjax.plot._spaces import policy, values

__all__ = ["convergence", "grid", "learning", "policy", "save", "values"]
