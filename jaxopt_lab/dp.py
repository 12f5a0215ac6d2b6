"""Dynamic programming: finite horizons, discounted problems, knapsacks, shortest paths and edit distances."""

from jaxopt_lab.discrete.discounted import policy_iteration, value_iteration
from jaxopt_lab.discrete.edits import edit_distance
from jaxopt_lab.discrete.horizon import finite_horizon
from jaxopt_lab.discrete.knapsack import knapsack
from jaxopt_lab.discrete.routes import shortest_paths

__all__ = ["edit_distance", "finite_horizon", "knapsack", "policy_iteration", "shortest_paths", "value_iteration"]
