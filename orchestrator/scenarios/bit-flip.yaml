description: A bit of each component flips. This may corrupt data and fail the run. Needs allowChaos.
rounds: 5
shuffle: true
steps:
  # The crash ends the generation that has the flipped bit.
  - do: inject bit-flip
    meanwhile: inject crash
    within: 500ms
