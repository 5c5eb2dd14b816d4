site_name: kinfit
theme: readthedocs
use_directory_urls: false
markdown_extensions:
  - mkdocs-click
nav:
  - Start: [tutorial.md, protocols.md]
  - Use: [inputs.md, outputs.md, viewer.md, cohorts.md, trials.md, python.md, learning.md, simulation.md]
  - Methods: [conversion.md, motion.md, aif.md, models.md, priors.md]
  - Look up: [reference.md, validation.md, benchmarks.md, architecture.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            show_root_heading: true
            show_source: false
            heading_level: 3
            members_order: source
            filters: ["!^_"]
