description: Every component, every active tender and the daemon are killed in the same instant.
rounds: 4
pause: 1s
steps:
  - do: inject crash
    together: true
  - do: kill tender daemon
    together: true
