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
      - When to use stateops: choosing.md
  - Guides:
      - Finding hidden copies: explain.md
      - Removing hidden copies: rewrite.md
      - Whole programs: whole-programs.md
      - Embedding tables: embeddings.md
      - Gradients through loops: loop-gradients.md
      - Steps: steps.md
      - Operators: operators.md
      - Buffers: buffers.md
      - Flax: flax.md
      - Sharding: sharding.md
      - Checkpoints: checkpoints.md
      - Export: export.md
      - Display: display.md
  - Reference:
      - API reference: api.md
      - Implementations: implementations.md
      - Upstream operators: upstream.md
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md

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
