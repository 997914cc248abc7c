description: Each component crashes, hangs, loses a request and leaks, and the disk is slow.
rounds: 2
shuffle: true
pause: 200ms
steps:
  - do: inject crash
  - do: inject hang
  - do: inject drop-request
  - do: inject leak
  - do: inject crash --at before-call
    services: [fs]
  - do: inject crash --at after-call
    services: [fs]
  - do: inject slow-disk --delay 20ms --for 500ms
