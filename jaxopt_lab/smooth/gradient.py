"""The gradient family. In the equations g is the gradient, t counts steps from 1, and products are elementwise.

Each `learning_rate` is a number, or a function of the count of earlier steps such as an optax schedule.
"""

import dataclasses
from typing import Any

import optax

from jaxopt_lab.core.arrays import pytree
from jaxopt_lab.core.inputs import require_range
from jaxopt_lab.core.staging import hold_functions
from jaxopt_lab.smooth.nonlinear_cg import NonlinearCG
from jaxopt_lab.smooth.rules import Rule
from jaxopt_lab.smooth.solver import Solver

_DECAYS = ("momentum", "decay", "rho", "b1", "b2")
# Under Adam's root, this changes no step and keeps the derivative finite where a gradient is zero.
_TINY = 1e-37


@dataclasses.dataclass(frozen=True)
class _GradientRule(Rule):
    learning_rate: Any

    def __post_init__(self) -> None:
        hold_functions(self, "learning_rate")
        for name, value in vars(self).items():
            require_range(name, value, below=1 if name in _DECAYS else float("inf"))


@pytree
@dataclasses.dataclass(frozen=True)
class GradientDescent(_GradientRule):
    """Steps against the gradient. With no `learning_rate`, a line search finds each step's.

        x <- x - learning_rate g

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.minimize(lambda x: (x - 3) ** 2, 1.0, jl.GradientDescent(0.25), gtol=0.1)
        >>> print(result.x, result.num_steps)
        2.96875 6

    Reference:
        Cauchy (1847).
    """

    learning_rate: Any = None

    @property
    def method(self) -> Solver:
        return NonlinearCG(restart_every=1) if self.learning_rate is None else super().method

    def transformation(self) -> optax.GradientTransformation:
        return optax.sgd(self.learning_rate)


@pytree
@dataclasses.dataclass(frozen=True)
class Momentum(_GradientRule):
    """The heavy-ball method.

        v <- momentum v + g
        x <- x - learning_rate v

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.minimize(lambda x: (x - 3) ** 2, 1.0, jl.Momentum(0.1))
        >>> print(f"{result.x:.3f}", result.success)
        3.000 True

    Reference:
        Polyak (1964).
    """

    momentum: Any = 0.9

    def transformation(self) -> optax.GradientTransformation:
        return optax.sgd(self.learning_rate, self.momentum)


@pytree
@dataclasses.dataclass(frozen=True)
class Nesterov(Momentum):
    """Momentum with the gradient taken ahead. Here x is that point ahead.

        v <- momentum v + g
        x <- x - learning_rate (g + momentum v)

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.minimize(lambda x: (x - 3) ** 2, 1.0, jl.Nesterov(0.1))
        >>> print(f"{result.x:.3f}", result.success)
        3.000 True

    Reference:
        Nesterov (1983); Sutskever, Martens, Dahl and Hinton (2013).
    """

    def transformation(self) -> optax.GradientTransformation:
        return optax.sgd(self.learning_rate, self.momentum, nesterov=True)


@pytree
@dataclasses.dataclass(frozen=True)
class AdaGrad(_GradientRule):
    """Each variable's rate falls with the sum of its squared gradients, which starts at `initial_accumulator_value`.

        s <- s + |g|^2
        x <- x - learning_rate g / sqrt(s + eps)

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.minimize(lambda x: (x - 3) ** 2, 1.0, jl.AdaGrad(1.0))
        >>> print(f"{result.x:.3f}", result.success)
        3.000 True

    Reference:
        Duchi, Hazan and Singer (2011).
    """

    initial_accumulator_value: Any = 0.1
    eps: Any = 1e-7

    def transformation(self) -> optax.GradientTransformation:
        return optax.adagrad(self.learning_rate, self.initial_accumulator_value, self.eps)


@pytree
@dataclasses.dataclass(frozen=True)
class AdaDelta(_GradientRule):
    """Steps take their size from earlier steps, so the rate can stay at 1. A complex number is two variables.

        s <- rho s + (1 - rho) g^2
        d  = g sqrt(u + eps) / sqrt(s + eps)
        u <- rho u + (1 - rho) d^2
        x <- x - learning_rate d

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.minimize(lambda x: (x - 3) ** 2, 1.0, jl.AdaDelta())
        >>> print(f"{result.x:.3f}", result.success)
        3.000 True

    Reference:
        Zeiler (2012).
    """

    learning_rate: Any = 1.0
    rho: Any = 0.9
    eps: Any = 1e-6

    def transformation(self) -> optax.GradientTransformation:
        # optax's AdaDelta squares a complex gradient where it should take the modulus.
        return optax.contrib.split_real_and_imaginary(optax.adadelta(self.learning_rate, self.rho, self.eps))


@pytree
@dataclasses.dataclass(frozen=True)
class RMSprop(_GradientRule):
    """Divides by a running root mean square, with `eps` inside the root. At a fixed rate it hovers near a minimum.

        s <- decay s + (1 - decay) |g|^2
        x <- x - learning_rate g / sqrt(s + eps)

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.minimize(lambda x: (x - 3) ** 2, 1.0, jl.RMSprop(lambda t: 0.1 * 0.99**t))
        >>> print(f"{result.x:.3f}", result.success)
        3.000 True

    Reference:
        Tieleman and Hinton (2012).
    """

    learning_rate: Any = 1e-3
    decay: Any = 0.9
    eps: Any = 1e-8

    def transformation(self) -> optax.GradientTransformation:
        return optax.rmsprop(self.learning_rate, self.decay, self.eps)


@pytree
@dataclasses.dataclass(frozen=True)
class Adam(_GradientRule):
    """Momentum divided by a running root mean square, both corrected for their start at zero.

        m <- b1 m + (1 - b1) g
        v <- b2 v + (1 - b2) |g|^2
        x <- x - learning_rate (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.minimize(lambda x: (x - 3) ** 2, 1.0, jl.Adam(0.1))
        >>> print(f"{result.x:.3f}", result.success)
        3.000 True

    Reference:
        Kingma and Ba (2015), Algorithm 1.
    """

    learning_rate: Any = 1e-3
    b1: Any = 0.9
    b2: Any = 0.999
    eps: Any = 1e-8

    def transformation(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate, self.b1, self.b2, self.eps, _TINY)


@pytree
@dataclasses.dataclass(frozen=True)
class Nadam(Adam):
    """Adam with Nesterov's momentum. With m and v as in `Adam`,

        n  = b1 m / (1 - b1^(t + 1)) + (1 - b1) g / (1 - b1^t)
        x <- x - learning_rate n / (sqrt(v / (1 - b2^t)) + eps)

    Examples:
        >>> import jaxopt_lab as jl
        >>> result = jl.minimize(lambda x: (x - 3) ** 2, 1.0, jl.Nadam(0.1))
        >>> print(f"{result.x:.3f}", result.success)
        3.000 True

    Reference:
        Dozat (2016).
    """

    def transformation(self) -> optax.GradientTransformation:
        return optax.nadam(self.learning_rate, self.b1, self.b2, self.eps, _TINY)
