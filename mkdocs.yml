site_name: jaxopt_lab
site_description: The optimization methods of machine learning, on JAX.
strict: true
# The built pages also work from the disk, with no server.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Docstrings describe like arguments together, and name those that `**options` passes on.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - methods.md
  - examples.md
  - Every call:
      - results.md
      - statuses.md
      - batches.md
      - derivatives.md
      - compilation.md
      - precision.md
      - limits.md
      - scale.md
      - plots.md
  - Smooth functions:
      - Minimization: minimize.md
      - constraints.md
      - Training: train.md
      - Inference: inference.md
  - Equations and fits:
      - Linear systems: cg.md
      - Linear least squares: lstsq.md
      - Nonlinear least squares: least-squares.md
      - Roots: root.md
      - Fixed points: fixed-point.md
  - Latent variables:
      - EM: em.md
      - mixtures.md
      - hmm.md
      - kmeans.md
      - plsa.md
      - extending.md
  - Programs and search:
      - programs.md
      - svm.md
      - Dynamic programming: dp.md
      - branching.md
      - heuristics.md
  - Coming from:
      - SciPy: from-scipy.md
      - scikit-learn: from-sklearn.md
      - hmmlearn: from-hmmlearn.md
      - jaxopt: from-jaxopt.md
      - Optimistix: from-optimistix.md
  - API:
      - Calls and results: api.md
      - Solvers: api-solvers.md
      - jl.em: api-em.md
      - jl.plot: api-plot.md
  - The project:
      - benchmarks.md
      - architecture.md
