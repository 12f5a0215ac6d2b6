"""pLSA sorts SciPy's functions by subject, from the words of their documentation alone.

Data: the docstrings of the installed SciPy, written by the SciPy developers (BSD licence).
"""

import inspect

import numpy as np
from scipy import linalg, ndimage, optimize, signal, stats
from sklearn.feature_extraction.text import CountVectorizer

import jaxopt_lab as jl

modules = [linalg, ndimage, optimize, signal, stats]
texts, sources = [], []
for number, module in enumerate(modules):
    for _, function in inspect.getmembers(module, inspect.isfunction):
        # The opening paragraph says what a function does. Much of the rest is shared among functions word for word.
        texts.append((inspect.getdoc(function) or "").partition("\n\n")[0])
        sources.append(number)

vectorizer = CountVectorizer(token_pattern=r"\b[a-z]{3,}\b", stop_words="english", min_df=3)
counts, words = vectorizer.fit_transform(texts), vectorizer.get_feature_names_out()
model = jl.em.PLSA(8)
fit = jl.em.fit(model, counts).check()
print(f"{counts.shape[0]} documents in {counts.shape[1]} words: {fit}")

probs, subjects = np.asarray(fit.x["probs"]), np.asarray(fit.x["weights"]).argmax(axis=1)
for topic, chances in enumerate(probs):
    members = np.bincount(np.array(sources)[subjects == topic], minlength=len(modules))
    print(f"{members.max():3} of {members.sum():3} from {modules[members.argmax()].__name__:14}", end=" ")
    print(*words[np.argsort(-chances)[:7]])

query = "eigenvalues of a banded matrix"
shares = model.fold_in(fit.x, vectorizer.transform([query])).check().x["weights"][0]
print(f"{query!r} is {shares.max():.0%} about:", *words[np.argsort(-probs[shares.argmax()])[:4]])
