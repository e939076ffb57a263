# Written by autotune. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 2
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: true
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
    batches_per_second: 8.878
    epoch_seconds: 3.379
    ram_gb: 0.5448
    ram_forecast_gb: 0.5448
  loader:
    setting: 2 workers, prefetch 2, persistent
    batches_per_second: 11.75
    epoch_seconds: 2.553
    ram_gb: 0.5713
    ram_forecast_gb: 0.5746
    gain:
      ratio: 1.324
      low: 1.077
      high: 1.626
      pairs: 5
  pipeline:
    setting: no workers, queue 2, cache 0.002 GB
    batches_per_second: 41.34
    epoch_seconds: 0.7257
    ram_gb: 0.5461
    ram_forecast_gb: 0.5466
    gain:
      ratio: 4.656
      low: 4.37
      high: 4.96
      pairs: 5
  ceiling:
    setting: data costs nothing
    batches_per_second: 45.89
    epoch_seconds: 0.6537
  cache:
    share: 1.0
    first_epoch_seconds: 1.841
    later_epoch_seconds: 0.7257
  ms_per_batch:
    reading: 83.64
    sample_cpu: 1.664
    collate: 0.02912
    step: 21.79
  advice:
  - Loading mostly waits for storage. Copy the data to a local disk, or read it in larger pieces.
  - Loading mostly waits, which threads do in less RAM. If the dataset is thread-safe, try --threads.
  notes:
  - Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it.
  search_seconds: 109.7
  check_seconds: 3.565
  launches: 2
  seed: 0
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 8.947, slowest: 8.713, fastest: 9.311, ram_gb: 0.5448}
  - {setting: '6 workers, prefetch 2, persistent', family: stock, workers: 6, batches_per_second: 10.75, slowest: 10.75, fastest: 10.75, ram_gb: 0.5974}
  - {setting: 'no workers, queue 2', family: queue, workers: 0, batches_per_second: 11.49, slowest: 11.49, fastest: 11.49, ram_gb: 0.5444}
  - {setting: '6 pooled workers, prefetch 2, persistent', family: pooled, workers: 6, batches_per_second: 10.32, slowest: 10.32, fastest: 10.32, ram_gb: 0.5962}
  - {setting: 'no workers, queue 2, cache 0.002 GB', family: queue, workers: 0, batches_per_second: 41.42, slowest: 40.0, fastest: 42.71, ram_gb: 0.5461}
  - {setting: '1 pooled worker, prefetch 2, persistent, cache 0.002 GB', family: pooled, workers: 1, batches_per_second: 34.13, slowest: 34.13, fastest: 34.13, ram_gb: 0.5559}
  - {setting: '6 pooled workers, prefetch 2, persistent, cache 0.002 GB', family: pooled, workers: 6, batches_per_second: 31.18, slowest: 31.18, fastest: 31.18, ram_gb: 0.5989}
  - {setting: 'no workers, cache 0.002 GB', family: queue, workers: 0, batches_per_second: 38.17, slowest: 37.39, fastest: 38.89, ram_gb: 0.5455}
  - {setting: '1 worker, prefetch 2, persistent', family: stock, workers: 1, batches_per_second: 10.46, slowest: 10.46, fastest: 10.46, ram_gb: 0.5542}
  - {setting: '2 workers, prefetch 2, persistent', family: stock, workers: 2, batches_per_second: 11.47, slowest: 9.833, fastest: 14.24, ram_gb: 0.5713}
  - {setting: '3 workers, prefetch 2, persistent', family: stock, workers: 3, batches_per_second: 9.133, slowest: 9.133, fastest: 9.133, ram_gb: 0.5713}
