"""Computing the products in a user's function in another way."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxopt_lab.core.arrays import PyTree
from jaxopt_lab.core.staging import Program, hoisted


def with_products(rule: Callable[[Any], Any], f: Callable[[PyTree], PyTree], x: PyTree) -> PyTree:
    """`f(x)`, with `rule(equation)` in place of each product outside a loop."""

    def rewritten(item: Any) -> Any:
        if isinstance(item, Jaxpr):
            return item.replace(eqns=list(map(rewritten_equation, item.eqns)))
        if isinstance(item, ClosedJaxpr):
            return item.replace(jaxpr=rewritten(item.jaxpr))
        return tuple(map(rewritten, item)) if type(item) is tuple else item

    def rewritten_equation(equation: Any) -> Any:
        if equation.primitive.name in ("jit", "cond"):
            return equation.replace(params={name: rewritten(value) for name, value in equation.params.items()})
        return rule(equation) if equation.primitive.name == "dot_general" else equation

    staged = hoisted(f, x)
    return dataclasses.replace(staged, program=Program(rewritten(staged.program.jaxpr), staged.program.output))(x)
