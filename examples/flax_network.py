"""A Flax network learns to read digits: Adam on small batches gets near a minimum, and L-BFGS on all the data finishes.

Data: the UCI handwritten digits of E. Alpaydin and C. Kaynak, from scikit-learn.
"""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxopt_lab as jl

images, labels = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(images / 16, labels, test_size=0.25, random_state=0)
# L-BFGS needs a smooth loss that has a minimum: hence tanh, and a penalty on the weights.
network, decay = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(10)]), 1e-3


def loss(params, batch):
    misfit = optax.softmax_cross_entropy_with_integer_labels(network.apply(params, batch[0]), batch[1])
    return misfit.mean() + decay / 2 * optax.tree.norm(params, squared=True)


start_key, shuffle_key = jax.random.split(jax.random.key(0))
start = network.init(start_key, X[:1])
rough = jl.train(loss, start, (X, y), jl.Adam(0.01), batch_size=32, epochs=30, key=shuffle_key).check()
finished = jl.minimize(loss, rough.x, jl.LBFGS(), args=((X, y),), history=True).check()

for name, result in {"Adam": rough, "L-BFGS": finished}.items():
    slope = optax.tree.norm(jax.grad(loss)(result.x, (X, y)))
    accuracy = jnp.mean(network.apply(result.x, X_test).argmax(axis=1) == y_test)
    print(f"{name:6} {result.num_steps:5} steps, loss {result.value:.5f}, gradient {slope:.0e}, {accuracy:.1%} right")

axes = jl.plot.convergence({"Adam": rough, "then L-BFGS": finished}, optimum=finished.value)
axes.figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "flax_network.png", dpi=100)
