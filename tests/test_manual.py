"""The manual agrees with the package: its names, its pages and its size limits."""

import functools
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lab as jl

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")}
README = (ROOT / "README.md").read_text(encoding="utf-8")
MODULES = [jl, jl.em, jl.dp, jl.plot]
PUBLIC = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}


def test_the_api_has_every_public_name_once():
    listed = re.findall(r"^::: (\S+)", "\n".join(PAGES.values()), re.MULTILINE)
    expected = set(PUBLIC) - {module.__name__ for module in MODULES}
    assert {name for name in expected if listed.count(name) != 1} == set()


def test_every_public_name_has_a_docstring_of_its_own():
    # A dataclass without one is given its signature.
    assert [name for name, item in PUBLIC.items() if not item.__doc__ or re.match(r"\w+\(", item.__doc__)] == []


def test_every_name_in_the_manual_exists():
    def exists(name):
        return functools.reduce(lambda item, part: getattr(item, part, None), name.split("."), jl) is not None

    names = set(re.findall(r"\bjl\.((?:\w+\.)*\w+)", "\n".join([README, *PAGES.values()])))
    assert len(names) > 50 and [name for name in names if not exists(name)] == []


def test_every_solver_is_among_the_methods():
    solvers = [name for name, item in vars(jl).items() if inspect.isclass(item) and hasattr(item, "step")]
    assert len(solvers) > 20 and [name for name in solvers if f"jl.{name}(" not in PAGES["methods.md"]] == []


def test_every_status_is_explained():
    assert set(re.findall(r"^\| `(\w+)` \|", PAGES["statuses.md"], re.MULTILINE)) == set(jl.Status.__members__)


def test_the_readme_links_to_every_page_and_to_nothing_missing():
    targets = set(re.findall(r"\]\(([^)#]+)", README))
    assert [target for target in targets if not (ROOT / target).exists()] == []
    assert {f"docs/{name}" for name in PAGES} - targets <= {"docs/index.md"}


def square(x):
    return jnp.sum(x**2)


def traced(call, *shapes):
    """Run `call` on arrays that take no memory."""
    return jax.eval_shape(call, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))


def dense(solver):
    return lambda n: traced(lambda x: jl.minimize(square, x, solver), (n + 1,))


def program(rows, columns):
    return traced(lambda c, A, b: jl.linprog(c, A_ub=A, b_ub=b), (columns,), (rows, columns), (rows,))


def constrained(variables, count):
    rule = jl.Inequality(lambda x: jnp.full(count, x[0]))
    return traced(lambda x: jl.minimize(square, x, constraints=[rule]), (variables,))


# Words from a row of the table, and a call that goes just beyond that row's limit n.
LIMITS = [
    *[(f"`{type(solver).__name__}`", dense(solver)) for solver in (jl.BFGS(), jl.SR1(), jl.Newton())],
    ("`Broyden`", lambda n: traced(lambda x: jl.root(jnp.sin, x, jl.Broyden()), (n + 1,))),
    ("`maximum_likelihood`", lambda n: jl.maximum_likelihood(lambda x, y: y * x[0], np.ones(n + 1), np.ones(3))),
    ("with `constraints`", lambda n: constrained(n + 1, 1)),
    ("Variables times constraints", lambda n: constrained(1024, n // 1024 + 1)),
    ("`quadprog`", lambda n: traced(jl.quadprog, (n + 1, n + 1), (n + 1,))),
    ("`linprog`", lambda n: program(n + 1, n + 1)),
    ("Entries of one matrix", lambda n: program(64, n // 64 + 1)),
    ("`svm`", lambda n: jl.svm(np.ones((rows := n // (100 * 99 // 2) + 1, 1)), np.arange(rows) % 100)),
    ("`dp.finite_horizon`", lambda n: jl.dp.finite_horizon([[0.0]], [[0]], horizon=n + 1)),
    ("`dp.knapsack`", lambda n: jl.dp.knapsack([1], [n], n // 2)),
    ("`dp.edit_distance`", lambda n: jl.dp.edit_distance(np.zeros(int(n**0.5) - 1, int), [0])),
    ("`tsp`", lambda n: traced(lambda distances: jl.tsp(distances, key=jax.random.key(0)), (n + 1, n + 1))),
    ("`Integers`", lambda n: jl.Integers(0, n + 1)),
]


@pytest.mark.parametrize(("words", "exceed"), LIMITS, ids=[words for words, _ in LIMITS])
def test_a_call_beyond_a_stated_limit_names_that_limit(words, exceed):
    row = next(line for line in PAGES["limits.md"].splitlines() if words in line)
    base, power, less = re.match(r" ([\d,]+)(?:\^(\d+))?(?: - (\d+))?", row.split("|")[3]).groups()
    limit = int(base.replace(",", "")) ** int(power or 1) - int(less or 0)
    with pytest.raises(ValueError, match=rf"\b{limit}\b|below 2\*\*{power}"):
        exceed(limit)
