site_name: pnp_wne
site_description: Image reconstruction with normalization-equivariant plug-and-play priors
# Plain .html links, so that the site can be opened from the file system.
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [site.css]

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
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: index.md
  - Background:
      - concepts.md
      - defaults.md
      - methods.md
      - noise.md
  - Guides:
      - your-data.md
      - microscopy.md
      - time-series.md
      - large-data.md
      - sensors.md
      - mri.md
      - ct.md
      - blind.md
      - nonlinear.md
      - training.md
      - deepinv.md
  - Reference:
      - commands.md
      - API:
          - Overview: api.md
          - reference/reconstruction.md
          - reference/files.md
          - reference/operators.md
          - reference/priors.md
          - reference/samplers.md
          - reference/modalities.md
          - reference/diagnostics.md
      - formats.md
      - priors.md
      - benchmarks.md
      - paper.md
  - Development:
      - add-modality.md
      - add-noise-model.md
      - add-prior.md
      - architecture.md
      - changelog.md
