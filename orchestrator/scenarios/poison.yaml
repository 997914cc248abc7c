description: One request keeps crashing its component, and fails alone. Needs allowChaos.
rounds: 2
shuffle: true
pause: 1s
steps:
  - do: inject poison
