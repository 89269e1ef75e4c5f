site_name: padlight
site_dir: build/site
strict: true
use_directory_urls: false # So that the pages also work from disk.
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from the web.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, CHANGELOG.md, examples, src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # The source is read, not imported, so the build needs no torch.
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]

nav:
  - Quick start: index.md
  - tutorial.md
  - how-it-works.md
  - Guides:
      - batching.md
      - sampling.md
      - modules.md
      - libraries.md
      - running.md
      - optimiser.md
      - ipu.md
      - cli.md
  - limits.md
  - benchmarks.md
  - Reference:
      - api.md
      - layers.md
      - features.md
      - patches.md
  - troubleshooting.md
  - contributing.md
  - changelog.md
