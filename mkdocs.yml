site_name: latentmark
site_description: A keyed audio watermark that survives neural codecs
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
      toggle: { icon: material/weather-night, name: Dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
      toggle: { icon: material/weather-sunny, name: Light }

nav:
  - Getting started: index.md
  - Use it:
      - Watermarking TTS output: tts.md
      - Choosing a backend: backends.md
      - Reading a result: results.md
      - Arrays and servers: audio.md
      - Reading files: reading-files.md
      - Writing files: writing-files.md
      - The command line: cli.md
      - The demo and Spaces: demo.md
      - Training: training.md
      - DeltaMark and NeuMark: papers.md
  - Understand it:
      - Benchmarks: benchmarks.md
      - The papers' benchmarks: paper-benchmarks.md
      - How it works: how-it-works.md
      - The watermark format: format.md
      - What it does not protect against: threats.md
  - Reference:
      - API: api.md
      - Development: development.md
      - Credits: credits.md

validation:
  anchors: warn
  omitted_files: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
