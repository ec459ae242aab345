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
  - Tutorial: tutorial.md
  - How to:
      - how-to/speed-up-a-script.md
      - how-to/fix-a-copy-by-hand.md
      - how-to/train-embedding-tables.md
      - how-to/differentiate-long-loops.md
      - how-to/keep-the-best-weights.md
      - how-to/save-and-resume.md
      - how-to/replay-from-many-environments.md
      - how-to/generate-without-end.md
      - how-to/serve-a-language-model.md
      - how-to/export-a-step.md
  - Reference:
      - explain: reference/explain.md
      - in_place: reference/in-place.md
      - Steps: reference/steps.md
      - reference/operators.md
      - reference/buffers.md
      - reference/flax.md
      - reference/sharding.md
      - reference/stored-format.md
      - reference/notebook-display.md
      - reference/implementations.md
      - Upstream operators: reference/upstream-operators.md
      - reference/limits.md
      - reference/api.md
      - reference/architecture.md
  - Benchmarks: benchmarks.md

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
