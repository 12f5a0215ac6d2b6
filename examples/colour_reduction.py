"""k-means picks the 16 colours that best stand for a photograph's 96,000.

Data: a photograph by danielbuechele on Flickr (CC BY 2.0), from scikit-learn.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import jaxopt_lab as jl

image = load_sample_image("china.jpg")
# Each colour once, weighted by its number of pixels, is the same problem in a third of the rows.
colours, positions, counts = np.unique(image.reshape(-1, 3), axis=0, return_inverse=True, return_counts=True)
fit = jl.em.fit(jl.em.KMeans(16), colours, weights=counts).check()
palette = np.asarray(fit.x["means"]).round().astype(np.uint8)
reduced = palette[np.asarray(fit.labels)[positions]].reshape(image.shape)
print(fit)
print(
    f"From {len(colours)} colours to {len(palette)}, a channel is off by {np.sqrt(fit.value / image.size):.1f} of 255."
)

figure = Figure(figsize=(9, 3.3), layout="constrained")
for axes, picture, count in zip(figure.subplots(1, 2), (image, reduced), (len(colours), len(palette))):
    axes.imshow(picture)
    axes.set_title(f"{count:,} colours")
    axes.set_axis_off()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "colour_reduction.png", dpi=100)
