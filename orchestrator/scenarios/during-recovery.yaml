description: A second fault comes while the first is being mended.
shuffle: true
pause: 200ms
steps:
  - do: inject crash
    meanwhile: kill tender
    within: 3ms
  - do: inject hang
    meanwhile: kill tender
    within: 30ms
  - do: inject hang
    meanwhile: kill supervisor
    within: 30ms
  - do: kill tender
    meanwhile: inject crash
  # The standby is taking over by then.
  - do: kill tender
    meanwhile: kill standby
    within: 2ms
  # The successor dies at these two.
  - do: inject kill-tender --at fence-cleared
    meanwhile: kill tender
  - do: inject kill-tender --at queue-resumed
    meanwhile: kill tender
  # The fence has host calls to wait for.
  - do: inject slow-disk --delay 50ms --for 500ms
    meanwhile: inject crash
    within: 200ms
  - do: inject slow-disk --delay 50ms --for 500ms
    meanwhile: kill tender
    within: 200ms
