description: Each host process of each backend is killed, and each tender is stopped.
shuffle: true
pause: 200ms
steps:
  - do: inject kill-tender
  - do: inject stop-tender
  - do: inject kill-standby
  - do: kill tender standby
  - do: kill supervisor
  - do: kill deputy
  - do: inject kill-tender --at request-taken --skip 20
  - do: inject kill-tender --at used-entry-written --skip 20
