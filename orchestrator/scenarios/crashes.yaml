description: Each component crashes ten times, one at a time.
rounds: 10
shuffle: true
pause: 200ms
steps:
  - do: inject crash
