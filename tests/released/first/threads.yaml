# Written by autotune. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 4
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: true
pipeline:
  num_workers: 4
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: true
  collation_queue_size: 0
  worker_kind: thread
  cache_ram_gb: 0
options:
  start_method: fork
  pin_memory: never
machine:
  os: linux
  wsl: false
  start_method: fork
  cores: 2
  ram_gb: 25.3
  ram_available_gb: 21.6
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
  verdict: faster
  baseline:
    setting: no workers
    batches_per_second: 14.72
    epoch_seconds: 4.077
    ram_gb: 0.5428
    ram_forecast_gb: 0.5428
  loader:
    setting: 4 workers, prefetch 2, persistent
    batches_per_second: 49.94
    epoch_seconds: 1.201
    ram_gb: 0.594
    ram_forecast_gb: 0.6023
    gain:
      ratio: 3.394
      low: 3.114
      high: 3.699
      pairs: 3
  pipeline:
    setting: 4 threads, prefetch 2, persistent
    batches_per_second: 58.39
    epoch_seconds: 1.028
    ram_gb: 0.5425
    ram_forecast_gb: 0.5425
    gain:
      ratio: 3.968
      low: 3.753
      high: 4.195
      pairs: 4
  ceiling:
    setting: data costs nothing
    batches_per_second: 58.86
    epoch_seconds: 1.019
  ms_per_batch:
    reading: 49.48
    sample_cpu: 0.7774
    collate: 0.02911
    step: 16.99
  advice:
  - 'The step is the limit now: only a faster model, precision or device will speed this up further.'
  notes:
  - Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it.
  - Speeds and gains are for training steps; validation and saving take what they took before.
  search_seconds: 78.69
  check_seconds: 2.244
  launches: 2
  seed: 0
  log: logs/output.log
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 14.74, slowest: 14.61, fastest: 14.93, ram_gb: 0.5428}
  - {setting: '4 workers, prefetch 2, persistent', family: stock, workers: 4, batches_per_second: 49.03, slowest: 47.53, fastest: 50.43, ram_gb: 0.594}
  - {setting: '4 threads, prefetch 2, persistent', family: threads, workers: 4, batches_per_second: 58.25, slowest: 56.67, fastest: 59.12, ram_gb: 0.5425}
  - {setting: '4 pooled workers, prefetch 2, persistent', family: pooled, workers: 4, batches_per_second: 53.38, slowest: 53.38, fastest: 53.38, ram_gb: 0.5726}
  - {setting: 'no workers, queue 2, cache 0.001 GB', family: queue, workers: 0, batches_per_second: 55.53, slowest: 55.53, fastest: 55.53, ram_gb: 0.5424}
  - {setting: '1 pooled worker, prefetch 2, persistent, cache 0.001 GB', family: pooled, workers: 1, batches_per_second: 51.05, slowest: 51.05, fastest: 51.05, ram_gb: 0.5514}
  - {setting: '4 threads, prefetch 2, persistent, cache 0.001 GB', family: threads, workers: 4, batches_per_second: 55.03, slowest: 55.03, fastest: 55.03, ram_gb: 0.5426}
  - {setting: '4 pooled workers, prefetch 2, persistent, cache 0.001 GB', family: pooled, workers: 4, batches_per_second: 50.83, slowest: 50.83, fastest: 50.83, ram_gb: 0.573}
  - {setting: 'no workers, cache 0.001 GB', family: queue, workers: 0, batches_per_second: 55.94, slowest: 55.34, fastest: 56.53, ram_gb: 0.5424}
  - {setting: '6 workers, prefetch 2, persistent', family: stock, workers: 6, batches_per_second: 41.59, slowest: 41.59, fastest: 41.59, ram_gb: 0.5952}
  - {setting: '3 workers, prefetch 2, persistent', family: stock, workers: 3, batches_per_second: 45.81, slowest: 44.0, fastest: 47.53, ram_gb: 0.5698}
  - {setting: '4 workers, prefetch 4, persistent', family: stock, workers: 4, batches_per_second: 39.18, slowest: 39.18, fastest: 39.18, ram_gb: 0.5776}
  - {setting: '3 threads, prefetch 2, persistent', family: threads, workers: 3, batches_per_second: 53.63, slowest: 53.31, fastest: 53.95, ram_gb: 0.5423}
  - {setting: '3 pooled workers, prefetch 2, persistent', family: pooled, workers: 3, batches_per_second: 52.69, slowest: 52.69, fastest: 52.69, ram_gb: 0.5649}
