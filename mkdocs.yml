site_name: sgdjax
site_description: Stochastic gradient descent for finite sums in JAX.
site_dir: build/site
exclude_docs: |
  *.py
  __pycache__
theme:
  name: readthedocs
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/griffe_extension.py]
            heading_level: 3
            members: false
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
nav:
  - index.md
  - tour.md
  - methods.md
  - uncertainty.md
  - recipes.md
  - statistics.md
  - scale.md
  - extending.md
  - theory.md
  - gradient-checks.md
  - reproducibility.md
  - performance.md
  - migrating.md
  - api.md
  - architecture.md
