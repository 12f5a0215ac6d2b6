"""A quadratic program as the last layer of a network, trained through its solutions.

In place of a softmax, the layer solves for the probabilities p that minimize p'Pp / 2 - scores'p. Most come out as
exactly zero, so each answer is a short list of candidates. Both P and the scores are learned.

Data: the UCI handwritten digits of E. Alpaydin and C. Kaynak, from scikit-learn.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxopt_lab as jl

images, labels = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(images / 16, labels, test_size=0.25, random_state=0)


def layer(P, scores):
    return jl.quadprog(P, -scores, A_eq=jnp.ones(10), b_eq=1, bounds=(0, None))


def network(params, images):
    return jax.vmap(layer, (None, 0))(jl.to_positive_definite(params["P"]), images @ params["W"] + params["b"])


def loss(params, batch):
    return jnp.mean(jnp.sum((network(params, batch[0]).x - jax.nn.one_hot(batch[1], 10)) ** 2, axis=1))


start = {"W": jnp.zeros((64, 10)), "b": jnp.zeros(10), "P": jl.from_positive_definite(jnp.eye(10))}
result = jl.train(loss, start, (X, y), jl.Adam(0.005), batch_size=32, epochs=15, key=jax.random.key(0)).check()
print(f"The loss fell from {result.history.value[0]:.3f} in the first epoch to {result.value:.3f}.")

chances = np.asarray(network(result.x, X_test).check().x)
print(f"Of {len(y_test)} new images, {np.mean(chances.argmax(axis=1) == y_test):.1%} are read right.")
listed = chances > 0
covered = listed[np.arange(len(y_test)), y_test].mean()
print(f"A list has {listed.sum(axis=1).mean():.1f} candidates on average, and {covered:.1%} hold the true digit.")
