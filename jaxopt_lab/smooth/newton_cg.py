"""Newton's method on Hessian-vector products, with a line search or a trust region."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxopt_lab.core.arrays import PyTree, norm, pick, pytree, ratio, static
from jaxopt_lab.core.inputs import require_count, require_range
from jaxopt_lab.core.schedule import Schedule
from jaxopt_lab.core.tiles import when
from jaxopt_lab.smooth import composite
from jaxopt_lab.smooth.line_search import Acceptance
from jaxopt_lab.smooth.objective import Objective, Point
from jaxopt_lab.smooth.region import Region, first_region, resized, restart_region, step_within
from jaxopt_lab.smooth.searching import LineSearchSolver, Move, Proposal


@pytree
@dataclasses.dataclass(frozen=True)
class NewtonCG(LineSearchSolver):
    """Line searches along Newton steps found by CG. No matrix is formed, so memory is linear in the variables.

        (H + damping I) d = -g

    CG stops early far from the minimum, and at the first direction whose curvature is not positive.

    Args:
        damping: Added to the Hessian's diagonal. It shortens the steps along flat directions.
        gauss_newton: For `f = jl.Composite(model, loss)`, use `J' L J` for H, where J is the Jacobian of the model and
            L the Hessian of the loss. With a convex loss it is never indefinite, which suits networks.
        max_cg_steps: The most products in one step.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> print(jl.minimize(lambda x: jnp.sum(jnp.cosh(x - 2)), jnp.zeros(2), jl.NewtonCG()).x.round(3))
        [2. 2.]

    Reference:
        Nocedal and Wright (2006), Numerical Optimization, section 7.1; Martens (2010) for networks.
    """

    needs_units = True

    damping: Any = None
    gauss_newton: bool = static(False)
    max_cg_steps: int = static(500)

    def __post_init__(self) -> None:
        require_range("damping", self.damping)
        require_count("max_cg_steps", self.max_cg_steps, 1)

    @property
    def knows_distance(self) -> bool:
        return self.damping is None

    def stage_parts(self, f: Callable[..., Any], x: PyTree, args: tuple[Any, ...]) -> Any:
        return composite.stage_parts(f, x, args) if self.gauss_newton else None

    def blank_memory(self, x: Array) -> Region:
        return first_region(x)

    def direction(
        self, memory: Region, objective: Objective, point: Point, wanted: Array, schedule: Schedule
    ) -> Proposal:
        def compute() -> Proposal:
            x = point.x
            plain = composite.gauss_newton_product(objective, x) if self.gauss_newton else objective.hessian_product(x)
            product = plain if self.damping is None else lambda v: plain(v) + jnp.asarray(self.damping, v.dtype) * v
            # The faster the gradient has been falling, the more an exact step is worth.
            progress = ratio(norm(memory.scale * point.gradient), memory.gradient_norm, 1)
            tol = jnp.clip(progress, objective.eps**0.5, 0.1)
            limit = min(self.max_cg_steps, 4 * len(x) + 10)
            return step_within(memory, product, objective, point, tol, limit, schedule).typed()

        return when(wanted, compute, Proposal(jnp.zeros_like(point.x)).typed())

    def learn(self, memory: Region, move: Move) -> Region:
        return memory._replace(
            gradient_norm=pick(move.accepted, norm(memory.scale * move.gradient), memory.gradient_norm)
        )

    def restart(self, memory: Region, diagonal: Array, due: Array) -> Region:
        return restart_region(memory, diagonal, due)


@pytree
@dataclasses.dataclass(frozen=True)
class TrustRegion(NewtonCG):
    """Newton-CG inside a radius, following negative curvature to the boundary.

        minimize  g'd + d'(H + damping I)d / 2  over  |d| <= radius

    The radius grows when the model foretells the fall of f and shrinks when it does not. A step that fails is
    shortened along its line, which spares solving again. The other arguments are those of `NewtonCG`.

    Args:
        radius: The first radius. By default the first step is unlimited, and sets it.

    Examples:
        >>> import jax.numpy as jnp, jaxopt_lab as jl
        >>> print(jl.minimize(lambda x: jnp.sum(jnp.cosh(x - 2)), jnp.zeros(2), jl.TrustRegion()).x.round(3))
        [2. 2.]

    Reference:
        Steihaug (1983); Nocedal and Yuan (1998), Combining trust region and line search techniques.
    """

    radius: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("radius", self.radius)

    @property
    def acceptance(self) -> Acceptance:
        return Acceptance(backtracks_only=True)

    def blank_memory(self, x: Array) -> Region:
        return first_region(x, self.radius)

    def learn(self, memory: Region, move: Move) -> Region:
        return resized(super().learn(memory, move), move)
