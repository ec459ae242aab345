site_name: stateops
site_description: In-place state for JAX, without giving up pure functions.

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

nav:
  - Home: index.md
  - Getting started:
      - Tutorial: tutorial.md
      - When to use stateops: reference/limits.md
  - Guides:
      - Finding hidden copies: reference/explain.md
      - Removing hidden copies: reference/in-place.md
      - Whole programs: reference/whole-programs.md
      - Embedding tables: how-to/train-embedding-tables.md
      - Gradients through loops: how-to/differentiate-long-loops.md
      - Steps: reference/steps.md
      - Operators: reference/operators.md
      - Buffers: reference/buffers.md
      - Flax: reference/flax.md
      - Sharding: reference/sharding.md
      - Checkpoints: how-to/save-and-resume.md
      - Export: how-to/export-a-step.md
      - Display: reference/display.md
  - Reference:
      - API reference: reference/api.md
      - Implementations: reference/implementations.md
      - Upstream operators: reference/upstream-operators.md
      - Benchmarks: benchmarks.md
      - Architecture: reference/architecture.md

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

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
            docstring_style: google
            docstring_section_style: list
            filters: ["!^_", "^__call__$", "!^tree_(un)?flatten"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
