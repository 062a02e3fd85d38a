site_name: Surefoot
site_description: Reinforcement learning in PyTorch, on any simulator and any device.
site_dir: build/site
strict: true
exclude_docs: hooks/
hooks: [docs/hooks/reference.py, docs/hooks/outside.py]
watch: [README.md, CHANGELOG.md, src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_attribute_values: false
            show_source: false
            docstring_section_style: list

nav:
  - Surefoot: index.md
  - Tutorial: tutorial.md
  - Your own env:
      - own-env.md
      - masks.md
      - many-agents.md
      - demonstrations.md
      - migrating.md
  - Robots:
      - walking.md
      - terrain.md
      - imitating.md
      - getting-up.md
      - lifting.md
      - viewer.md
      - deploying.md
      - own-task.md
  - Learning:
      - agents.md
      - memory.md
      - extending.md
      - own-algorithm.md
      - compiling.md
  - Envs:
      - envs.md
      - simulators.md
      - gradients.md
      - devices.md
  - Runs:
      - runs.md
      - metrics.md
      - experiments.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/surefoot.md
      - reference/robots.md
      - reference/nn.md
      - reference/transforms.md
      - reference/adapters.md
      - reference/bridge.md
      - reference/testing.md
      - reference/tree.md
  - More:
      - results.md
      - troubleshooting.md
      - changelog.md
      - checkpoints.md
      - architecture.md
