database:
  backend: sqlite
  sqlite_dir: .deer-flow/data
  checkpoint_channel_mode: delta
  checkpoint_delta:
    snapshot_frequency: 10
  checkpoint_cache:
    type: memory
    max_entries: 128
  # Deletes old checkpoints and idle threads in the background: see docs/retention.md.
  # checkpoint_retention:
  #   keep_last: 20
  #   idle: 30d
