"""The three core jobs: a batch of linear systems, a Gaussian mixture, and a minimization."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lab as jl

rng = np.random.default_rng(0)

# 1. Ten thousand linear systems in one call. Each has its own status, step count and true residual.
roots = rng.normal(size=(10_000, 16, 32))
A, b = roots @ roots.mT, rng.normal(size=(10_000, 16))
systems = jax.vmap(jl.cg)(A, b)
print(systems)
print(f"  worst residual {np.max(np.asarray(systems.error)):.1e}")

# 2. A Gaussian mixture, from the best of several k-means++ starts.
centres = np.array([[0, 0], [5, 1], [2, 6]])
data = centres[rng.integers(3, size=20_000)] + rng.normal(size=(20_000, 2))
model = jl.em.GaussianMixture(3)
fit = jl.em.fit(model, data).check()
print(fit)
print("  means", np.asarray(fit.x["means"], float).round(1).tolist())


# 3. A minimization over a pytree. New values of `args` reuse the compiled solver.
def rosenbrock(point, a):
    return jnp.square(a - point["x"]) + 100 * jnp.square(point["y"] - point["x"] ** 2)


for a in (1.0, 2.0):
    minimum = jl.minimize(rosenbrock, {"x": -1.2, "y": 1.0}, jl.LBFGS(), args=(a,)).check()
    print(minimum)
    print(f"  x = {minimum.x['x']:.3f}, y = {minimum.x['y']:.3f}")
