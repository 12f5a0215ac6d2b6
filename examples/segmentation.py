"""A Gaussian mixture over the colours of 273,280 pixels segments a picture of a flower.

Data: a photograph by vultilion on Flickr (CC BY 2.0), from scikit-learn.
"""

import sys

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import jaxopt_lab as jl

image = load_sample_image("flower.jpg")
pixels = image.reshape(-1, 3)
model = jl.em.GaussianMixture(3)
fit = jl.em.fit(model, pixels).check()
segments = np.asarray(model.predict(fit.x, pixels)).reshape(image.shape[:2])
print(fit)
for weight, mean in zip(fit.x["weights"], fit.x["means"]):
    print(f"{weight:4.0%} of the pixels lie around red, green, blue = {np.asarray(mean, int)}")

figure = Figure(figsize=(10, 2.6), layout="constrained")
left, middle, right = figure.subplots(1, 3)
left.imshow(image)
middle.imshow(segments, cmap=ListedColormap([f"C{j}" for j in range(model.k)]), interpolation="nearest")
jl.plot.ellipses(model, fit.x, pixels[::101], ax=right).set(xlabel="red", ylabel="green")
left.set_axis_off()
middle.set_axis_off()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "segmentation.png", dpi=80)
