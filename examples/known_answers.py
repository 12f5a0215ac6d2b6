"""Four problems whose answers are known in closed form, each solved by a different method."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lab as jl


def report(name, found, expected):
    print(f"{name}: off by {np.abs(found - expected).max():.0e}")


def main():
    rng = np.random.default_rng(0)

    a, s = np.array([1.0, -2.0, 2.0]), 0.5
    cubic = jl.minimize(lambda x: a @ x + s / 3 * jnp.linalg.norm(x) ** 3, np.ones(3), jl.GradientDescent()).check()
    report("Cubic penalty", cubic.x, -a / np.sqrt(s * np.linalg.norm(a)))

    A, B = rng.normal(size=(10, 4)), rng.normal(size=(10, 3))
    fit = jl.minimize(lambda X: jnp.sum((A @ X - B) ** 2), np.zeros((4, 3)), jl.NonlinearCG()).check()
    report("Least squares", fit.x, np.linalg.pinv(A) @ B)

    S = A.T @ A

    def misfit(z):
        X = jl.to_positive_definite(z)
        return jnp.trace(jnp.linalg.solve(X, S)) + jnp.linalg.slogdet(X)[1]

    covariance = jl.minimize(misfit, jl.from_positive_definite(np.eye(4)), jl.TrustRegion()).check()
    report("Covariance", jl.to_positive_definite(covariance.x), S)

    def rayleigh(x):
        return x @ S @ x / (x @ x)

    values, vectors = np.linalg.eigh(S)
    extremes = [solve(rayleigh, np.ones(4), jl.LBFGS()).check().value for solve in (jl.minimize, jl.maximize)]
    report("Extreme eigenvalues", np.array(extremes), values[[0, -1]])
    # The quotient is constant along x, so at its extremes the Hessian is singular and cannot tell.
    print("Eigenvectors:", *(jl.classify(rayleigh, vector).kind.name for vector in vectors.T))


with jax.enable_x64(True):
    main()
