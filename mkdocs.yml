site_name: pysb-kernel
site_description: A Jupyter kernel that runs each cell in a sandbox
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]
theme:
  name: mkdocs
  highlightjs: false # It would be loaded from another site.
markdown_extensions:
  - toc: { permalink: true }
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Starts:
      - Notebooks: start-notebooks.md
      - Agents: start-agents.md
      - Teaching: start-teaching.md
  - Tasks:
      - kernel.md
      - questions.md
      - extension.md
      - undo.md
      - undo-files.md
      - debugger.md
      - files.md
      - trust.md
      - packages.md
      - programs.md
      - limits.md
      - network.md
      - secrets.md
      - databases.md
      - aws.md
      - protocols.md
      - audit.md
      - agents.md
      - teaching.md
      - batch.md
      - pysandboxes.md
  - Reference:
      - glossary.md
      - profiles.md
      - api.md
      - outputs.md
      - values.md
      - comm.md
      - language.md
      - providers.md
      - qemu.md
      - security.md
      - syscalls.md
      - gateway.md
      - performance.md
      - architecture.md
      - changelog.md
