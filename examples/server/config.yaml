database:
  backend: sqlite
  sqlite_dir: .
  checkpoint_channel_mode: delta
  checkpoint_delta:
    snapshot_frequency: 50
