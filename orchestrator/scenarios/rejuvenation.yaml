description: One after the other, components reach their heap limit and tenders are replaced.
rounds: 4
steps:
  - do: inject leak
  - do: rollout restart
