database:
  backend: sqlite
  sqlite_dir: .deer-flow/data
  checkpoint_channel_mode: delta
  checkpoint_delta:
    snapshot_frequency: 10
  checkpoint_cache:
    type: memory
    max_entries: 128
