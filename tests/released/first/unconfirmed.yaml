# Written by autotune. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 0
  prefetch_factor: null
  pin_memory: false
  persistent_workers: false
pipeline: null
options: {}
machine:
  os: linux
  wsl: false
  start_method: fork
  cores: 2
  ram_gb: 25.3
  ram_available_gb: 21.4
  shm_free_gb: 25.3
  ranks: 1
  gpus: []
workload:
  name: train
  command:
  - python
  - train.py
  - slow
  - '9999'
  dataset: Slow
  samples: 240
  batch_size: 4
  batches_per_epoch: 60
  loader: train.py:26
  loader_id: 713df078
  device: cpu
evidence:
  measured: true
  verdict: unconfirmed
  baseline:
    setting: no workers
    batches_per_second: 13.85
    epoch_seconds: 4.333
    ram_gb: 0.5429
    ram_forecast_gb: 0.5429
  loader:
    setting: no workers
    batches_per_second: 13.85
    epoch_seconds: 4.333
    ram_gb: 0.5429
    ram_forecast_gb: 0.5429
  ceiling:
    setting: data costs nothing
    batches_per_second: 56.56
    epoch_seconds: 1.061
  ms_per_batch:
    reading: 53.54
    sample_cpu: 0.6358
    collate: 0.09785
    step: 17.68
  advice:
  - Loading mostly waits for storage. Copy the data to a local disk, or read it in larger pieces.
  - Loading mostly waits, which threads do in less RAM. If the dataset is thread-safe, try --threads.
  notes:
  - Speeds and gains are for training steps; validation and saving take what they took before.
  search_seconds: 25.32
  check_seconds: 1.175
  launches: 1
  seed: 0
  log: logs/output.log
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 13.85, slowest: 13.85, fastest: 13.85, ram_gb: 0.5429}
