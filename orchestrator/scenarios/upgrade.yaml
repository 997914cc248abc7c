description: Each backend is upgraded and goes back, and three upgrades fail on probation.
pause: 200ms
steps:
  - do: rollout upgrade --probation 200ms
  - do: rollout undo --probation 200ms
  - do: rollout upgrade --probation 1m
    meanwhile: inject crash
    within: 100ms
    rollsBack: true
  - do: rollout upgrade --probation 1m
    meanwhile: kill tender
    within: 100ms
    rollsBack: true
  - do: rollout upgrade --probation 1m
    meanwhile: kill supervisor
    within: 100ms
    rollsBack: true
