"""Latent-variable models fitted by EM. A model is a structure, such as `Mixture`, over a `Family`."""

from jaxopt_lab.em.family import Family
from jaxopt_lab.em.fitting import fit
from jaxopt_lab.em.gaussian import Gaussian
from jaxopt_lab.em.mixture import GaussianMixture, Mixture
from jaxopt_lab.em.result import FitResult

__all__ = ["Family", "FitResult", "Gaussian", "GaussianMixture", "Mixture", "fit"]
