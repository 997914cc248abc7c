description: Each engine's daemon crashes, its kernel panics and its VMM is killed, and then all die at once. Needs --target.
shuffle: true
steps:
  - do: inject crash
  - do: inject panic-kernel
  - do: kill component
  - do: kill tender
  - do: kill component
    together: true
