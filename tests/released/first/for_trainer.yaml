# Written by autotune. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 3
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: true
pipeline: null
options: {}
machine:
  os: linux
  wsl: false
  start_method: fork
  cores: 2
  ram_gb: 25.3
  ram_available_gb: 21.5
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
  trainer: sam-rfi
evidence:
  measured: true
  verdict: faster
  baseline:
    setting: no workers
    batches_per_second: 14.26
    epoch_seconds: 4.209
    ram_gb: 0.543
    ram_forecast_gb: 0.543
  loader:
    setting: 3 workers, prefetch 2, persistent
    batches_per_second: 37.63
    epoch_seconds: 1.595
    ram_gb: 0.573
    ram_forecast_gb: 0.5875
    gain:
      ratio: 2.639
      low: 2.393
      high: 2.912
      pairs: 6
  ceiling:
    setting: data costs nothing
    batches_per_second: 61.96
    epoch_seconds: 0.9684
  advice_cache_ram_gb: 0.001
  ms_per_batch:
    reading: 49.81
    sample_cpu: 0.6513
    collate: 0.03712
    step: 16.14
  unchecked:
  - The budget left no time to confirm in a fresh launch; the pairs ran in the first.
  advice:
  - Loading mostly waits for storage. Copy the data to a local disk, or read it in larger pieces.
  notes:
  - Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it.
  - Speeds and gains are for training steps; validation and saving take what they took before.
  search_seconds: 53.31
  check_seconds: 1.239
  launches: 1
  seed: 0
  log: logs/output.log
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 14.29, slowest: 13.93, fastest: 14.64, ram_gb: 0.543}
  - {setting: '4 workers, prefetch 2, persistent', family: stock, workers: 4, batches_per_second: 40.41, slowest: 38.4, fastest: 41.98, ram_gb: 0.581}
  - {setting: '6 workers, prefetch 2, persistent', family: stock, workers: 6, batches_per_second: 37.13, slowest: 37.13, fastest: 37.13, ram_gb: 0.5956}
  - {setting: '3 workers, prefetch 2, persistent', family: stock, workers: 3, batches_per_second: 38.26, slowest: 34.27, fastest: 42.22, ram_gb: 0.573}
  - {setting: '4 workers, prefetch 4, persistent', family: stock, workers: 4, batches_per_second: 40.0, slowest: 40.0, fastest: 40.0, ram_gb: 0.5782}
