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
  ram_available_gb: 18.6
  shm_free_gb: 25.3
  ranks: 1
  gpus: []
workload:
  name: demo
  model: demo
  data: photos
  dataset: ImageFiles
  samples: 200
  batch_size: 16
  batches_per_epoch: 12
  device: cpu
evidence:
  measured: true
  verdict: unconfirmed
  baseline:
    setting: no workers
    batches_per_second: 16.66
    epoch_seconds: 0.7202
    ram_gb: 0.7261
    ram_forecast_gb: 0.7261
  loader:
    setting: no workers
    batches_per_second: 16.66
    epoch_seconds: 0.7202
    ram_gb: 0.7261
    ram_forecast_gb: 0.7261
  ceiling:
    setting: data costs nothing
    batches_per_second: 26.14
    epoch_seconds: 0.459
  ms_per_batch:
    reading: 14.69
    sample_cpu: 6.563
    collate: 0.2784
    step: 38.25
  rejections:
  - setting: no workers, queue 2
    cause: the dataset draws from the global random generators, so with a loading thread a seeded run would not repeat
    fix: Pass --threads if that is acceptable.
    would_unlock: 1.57
  advice:
  - Loading mostly waits for storage. Copy the data to a local disk, or read it in larger pieces.
  search_seconds: 25.85
  check_seconds: 1.608
  launches: 1
  seed: 0
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 16.66, slowest: 16.66, fastest: 16.66, ram_gb: 0.7261}
  - {setting: '1 worker, prefetch 2, persistent', family: stock, workers: 1, batches_per_second: 10.48, slowest: 10.48, fastest: 10.48, ram_gb: 0.7404}
  - {setting: '1 pooled worker, prefetch 2, persistent', family: pooled, workers: 1, batches_per_second: 9.965, slowest: 9.965, fastest: 9.965, ram_gb: 0.7417}
