site_name: gpulosses
site_description: JAX losses that are fast on the GPU and never lie.
strict: true
validation:
  anchors: warn
  omitted_files: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options:
              warn_missing_types: false
            docstring_section_style: list
            separate_signature: true
            show_root_toc_entry: false
            show_source: false

nav:
  - Guide:
      - index.md
      - losses.md
      - heads.md
      - fine_tuning.md
      - embeddings.md
      - generators.md
      - mnist.md
      - forecasts.md
      - spectral.md
      - large_jobs.md
  - Reference:
      - reference.md
      - migrating.md
      - numerics.md
      - isl.md
      - spectral_methods.md
      - kernels.md
      - back_ends.md
      - sharding.md
  - Measurements:
      - benchmarks.md
      - results/summary.md
      - results/isl.md
      - results/pooled.md
      - results/elementwise.md
      - results/cross_entropy.md
      - results/heads.md
      - results/ctc.md
      - results/pairs.md
      - results/crps.md
      - results/spectral.md
      - results/small.md
      - results/everyday.md
      - results/steps.md
      - quality.md
  - internals.md
