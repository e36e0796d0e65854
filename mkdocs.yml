# The manual as a site: bash scripts/docs.sh serve
site_name: fedprompt
site_description: Federated prompt learning for CLIP, with adaptation at test time
site_dir: build/site
use_directory_urls: false  # so that the built pages also open as plain files
strict: true

validation:
  nav: {omitted_files: warn}
  links: {anchors: warn, absolute_links: warn, unrecognized_links: warn}
not_in_nav: /examples/

theme:
  name: material
  font: false  # or every reader's browser would call on Google
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Use dark colours}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Use light colours}
extra_css: [style.css]

hooks: [scripts/site_pages.py]
markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            members: false
            docstring_section_style: list
            docstring_options: {warnings: false}  # one line may describe several arguments
            separate_signature: true
            show_root_heading: true
            show_bases: false
            show_source: false

nav:
  - Getting started:
      - Overview: index.md
      - own-images.md
      - python.md
      - coop.md
  - How to:
      - predicting.md
      - evaluating.md
      - updating.md
      - onnx.md
      - several-machines.md
      - privacy.md
      - service.md
      - benchmarks.md
      - extending.md
      - hooks.md
  - Methods:
      - cote.md
      - fedcsap.md
      - tally.md
      - adapters.md
      - baselines.md
      - protocols.md
  - Results:
      - Accuracy: results.md
      - Speed: performance.md
  - Reference:
      - configuration.md
      - datasets.md
      - backbones.md
      - runs.md
      - reference/commands.md
      - Config keys: reference/keys.md
      - All methods: reference/methods.md
      - All datasets: reference/datasets.md
      - Shipped grids: reference/grids.md
      - Limits on input: reference/limits.md
      - reference/python.md
      - reference/hooks.md
  - The project:
      - design.md
      - CONTRIBUTING.md
      - CHANGELOG.md
