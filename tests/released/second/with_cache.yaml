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
  collation_queue_size: 2
  worker_kind: process
  cache_ram_gb: 0.002
options: {}
machine:
  os: linux
  wsl: false
  start_method: fork
  cores: 2
  ram_gb: 25.3
  ram_available_gb: 20.5
  shm_free_gb: 25.2
  ranks: 1
  gpus: []
workload:
  name: disk
  command:
  - python
  - disk.py
  - plain
  dataset: OneReader
  samples: 120
  batch_size: 4
  batches_per_epoch: 30
  loader: disk.py:13
  loader_id: e5431c7c
  device: cpu
evidence:
  measured: true
  verdict: faster
  baseline:
    setting: no workers
    batches_per_second: 8.861
    epoch_seconds: 3.386
    ram_gb: 0.549
    ram_forecast_gb: 0.549
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  loader:
    setting: no workers
    batches_per_second: 8.861
    epoch_seconds: 3.386
    ram_gb: 0.549
    ram_forecast_gb: 0.549
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  pipeline:
    setting: no workers, queue 2, cache 0.002 GB
    batches_per_second: 37.62
    epoch_seconds: 0.7975
    ram_gb: 0.5487
    ram_forecast_gb: 0.5496
    gain:
      ratio: 4.246
      low: 3.873
      high: 4.654
      pairs: 5
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
      collation_queue_size: 2
      worker_kind: process
      cache_ram_gb: 0.002
  ceiling:
    setting: data costs nothing
    batches_per_second: 45.43
    epoch_seconds: 0.6604
  cache:
    share: 1.0
    first_epoch_seconds: 3.003
    later_epoch_seconds: 0.7975
  ms_per_batch:
    reading: 76.37
    sample_cpu: 2.034
    collate: 0.01745
    step: 22.01
  costly_lines:
  - 100% __getitem__, disk.py:8 (waiting)
  unchecked:
  - If your loop changes the dataset in mid-epoch later on, batches that were loaded ahead will miss that.
  advice:
  - 'Loading mostly waits, and what for is unknown: it may be storage, a network or a lock.'
  - Threads would wait in less RAM than workers. If the dataset is thread-safe, try --threads.
  search_seconds: 94.55
  check_seconds: 5.071
  launches: 1
  seed: 0
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 8.911, slowest: 8.746, fastest: 9.266, ram_gb: 0.549, proposed_by: you}
  - {setting: '5 workers, prefetch 2, persistent', family: stock, workers: 5, batches_per_second: 11.3, slowest: 8.551, fastest: 22.4, ram_gb: 0.5982, proposed_by: policy}
  - {setting: '5 pooled workers, prefetch 2', family: pooled, workers: 5, batches_per_second: 8.374, slowest: 8.374, fastest: 8.374, ram_gb: 0.591, proposed_by: policy}
  - {setting: 'no workers, queue 2, cache 0.002 GB', family: queue, workers: 0, batches_per_second: 38.56, slowest: 35.03, fastest: 41.77, ram_gb: 0.5487, proposed_by: cache}
  - {setting: '1 pooled worker, prefetch 2, cache 0.002 GB', family: pooled, workers: 1, batches_per_second: 28.6, slowest: 28.6, fastest: 28.6, ram_gb: 0.559, proposed_by: cache}
  - {setting: '5 pooled workers, prefetch 2, cache 0.002 GB', family: pooled, workers: 5, batches_per_second: 14.92, slowest: 14.92, fastest: 14.92, ram_gb: 0.5936, proposed_by: cache}
  - {setting: 'no workers, cache 0.002 GB', family: queue, workers: 0, batches_per_second: 36.58, slowest: 33.87, fastest: 40.55, ram_gb: 0.5487, proposed_by: cache}
  - {setting: '2 workers, prefetch 2, persistent', family: stock, workers: 2, batches_per_second: 11.17, slowest: 11.17, fastest: 11.17, ram_gb: 0.5717, proposed_by: policy}
  - {setting: '2 workers, prefetch 4, persistent', family: stock, workers: 2, batches_per_second: 11.02, slowest: 10.55, fastest: 11.54, ram_gb: 0.5685, proposed_by: optuna}
  - {setting: '1 worker, prefetch 4, persistent', family: stock, workers: 1, batches_per_second: 9.738, slowest: 9.738, fastest: 9.738, ram_gb: 0.5583, proposed_by: policy}
  - {setting: '1 worker, prefetch 2, persistent', family: stock, workers: 1, batches_per_second: 11.14, slowest: 11.11, fastest: 11.18, ram_gb: 0.5604, proposed_by: preset}
  - {setting: '2 pooled workers, prefetch 2', family: pooled, workers: 2, batches_per_second: 9.231, slowest: 9.231, fastest: 9.231, ram_gb: 0.5647, proposed_by: policy}
  - {setting: 'no workers, queue 4', family: queue, workers: 0, batches_per_second: 11.35, slowest: 11.35, fastest: 11.35, ram_gb: 0.5486, proposed_by: optuna}
  - {setting: 'no workers, queue 2', family: queue, workers: 0, batches_per_second: 10.81, slowest: 10.81, fastest: 10.81, ram_gb: 0.5475, proposed_by: policy}
  - {setting: '1 pooled worker, prefetch 4', family: pooled, workers: 1, batches_per_second: 9.55, slowest: 9.55, fastest: 9.55, ram_gb: 0.5578, proposed_by: optuna}
