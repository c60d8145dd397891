site_name: rollout
strict: true
hooks: [checks/manual/site.py]
theme:
  name: mkdocs
  highlightjs: false  # so that the site fetches nothing
markdown_extensions: [{toc: {permalink: true}}]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/train.md
      - guides/recipes.md
      - guides/rewards.md
      - guides/viewer.md
      - guides/troubleshooting.md
      - guides/episodes.md
      - guides/your-agent.md
      - guides/environments.md
      - guides/training.md
      - guides/policy.md
      - guides/trl.md
      - guides/verl.md
      - guides/offline.md
      - guides/memory.md
      - guides/scaling.md
      - guides/production.md
  - Reference:
      - reference/flags.md
      - reference/python.md
      - reference/prompts.md
      - reference/models.md
      - reference/http-api.md
      - reference/agents.md
      - reference/updates.md
      - reference/sglang.md
      - reference/vllm.md
      - reference/operations.md
      - reference/glossary.md
  - Design:
      - design/architecture.md
      - design/adding-a-model.md
      - design/performance.md
      - design/gpu.md
  - CHANGELOG.md
