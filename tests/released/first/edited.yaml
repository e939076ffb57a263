# Written by autotune. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 0
  prefetch_factor: null
  pin_memory: false
  persistent_workers: false
pipeline:
  num_workers: 0
  prefetch_factor: null
  pin_memory: false
  persistent_workers: false
  collation_queue_size: 7
  worker_kind: process
  cache_ram_gb: 0
options: {}
machine:
  os: linux
  wsl: false
  start_method: fork
  cores: 2
  ram_gb: 25.3
  ram_available_gb: 24.1
  shm_free_gb: 25.3
  ranks: 1
  gpus: []
workload:
  name: latents
  model: latents.py:build
  dataset: Latents
  samples: 17
  batch_size: 1
  batches_per_epoch: 17
  device: cpu
evidence:
  measured: true
  verdict: faster
  baseline:
    setting: no workers
    batches_per_second: 36.82
    epoch_seconds: 0.4617
    ram_gb: 0.9369
    ram_forecast_gb: 0.9369
  loader:
    setting: no workers
    batches_per_second: 36.82
    epoch_seconds: 0.4617
    ram_gb: 0.9369
    ram_forecast_gb: 0.9369
  pipeline:
    setting: no workers, queue 2
    batches_per_second: 46.16
    epoch_seconds: 0.3683
    ram_gb: 1.156
    ram_forecast_gb: 1.156
    gain:
      ratio: 1.254
      low: 1.169
      high: 1.344
      pairs: 5
  ceiling:
    setting: data costs nothing
    batches_per_second: 49.47
    epoch_seconds: 0.3437
  ms_per_batch:
    reading: 0.02135
    sample_cpu: 3.446
    collate: 1.519
    step: 20.22
  advice:
  - 'The step is the limit now: only a faster model, precision or device will speed this up further.'
  search_seconds: 33.45
  launches: 2
  seed: 0
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 36.53, slowest: 33.53, fastest: 38.89, ram_gb: 0.9369}
  - {setting: '1 worker, prefetch 2, persistent', family: stock, workers: 1, batches_per_second: 32.5, slowest: 29.48, fastest: 35.83, ram_gb: 1.255}
  - {setting: '1 pooled worker, prefetch 2, persistent', family: pooled, workers: 1, batches_per_second: 46.09, slowest: 46.09, fastest: 46.09, ram_gb: 1.104}
  - {setting: 'no workers, queue 2', family: queue, workers: 0, batches_per_second: 46.13, slowest: 45.1, fastest: 46.91, ram_gb: 1.156}
  - {setting: '2 workers, prefetch 2, persistent', family: stock, workers: 2, batches_per_second: 34.68, slowest: 34.68, fastest: 34.68, ram_gb: 1.516}
  - {setting: '1 worker, prefetch 4, persistent', family: stock, workers: 1, batches_per_second: 34.32, slowest: 34.32, fastest: 34.32, ram_gb: 1.271}
  - {setting: '2 pooled workers, prefetch 2, persistent', family: pooled, workers: 2, batches_per_second: 45.7, slowest: 45.7, fastest: 45.7, ram_gb: 1.398}
  - {setting: '1 pooled worker, prefetch 4, persistent', family: pooled, workers: 1, batches_per_second: 42.9, slowest: 42.9, fastest: 42.9, ram_gb: 1.295}
  - {setting: '1 pooled worker, prefetch 2, persistent, queue 2', family: pooled, workers: 1, batches_per_second: 46.38, slowest: 46.02, fastest: 46.7, ram_gb: 1.2}
  - {setting: '2 pooled workers, prefetch 2, persistent, queue 4', family: pooled, workers: 2, batches_per_second: 43.41, slowest: 43.41, fastest: 43.41, ram_gb: 1.453}
  - {setting: '4 workers, prefetch 1, persistent', family: stock, workers: 4, batches_per_second: 26.72, slowest: 26.72, fastest: 26.72, ram_gb: 1.635}
