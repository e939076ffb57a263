# Written by autotune. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 2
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
  ram_available_gb: 19.2
  shm_free_gb: 25.3
  ranks: 1
  gpus: []
workload:
  name: disk
  command:
  - python
  - disk.py
  - random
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
    batches_per_second: 8.864
    epoch_seconds: 3.385
    ram_gb: 0.549
    ram_forecast_gb: 0.549
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  loader:
    setting: 2 workers, prefetch 2, persistent
    batches_per_second: 11.11
    epoch_seconds: 2.701
    ram_gb: 0.5702
    ram_forecast_gb: 0.5776
    gain:
      ratio: 1.253
      low: 1.085
      high: 1.447
      pairs: 6
    settings:
      num_workers: 2
      prefetch_factor: 2
      pin_memory: false
      persistent_workers: true
  ceiling:
    setting: data costs nothing
    batches_per_second: 41.55
    epoch_seconds: 0.722
  ms_per_batch:
    reading: 79.25
    sample_cpu: 2.353
    collate: 0.02761
    step: 24.07
  costly_lines:
  - 92% __getitem__, disk.py:8 (waiting)
  rejections:
  - setting: the cache
    cause: 'the dataset cannot be cached: its samples are random'
    fix: Put autotune.cached(dataset, ram_gb=...) beneath the part that varies.
    would_unlock: 4.69
  unchecked:
  - The budget left no time to confirm in a fresh launch; the settings were compared in the first.
  - 'Your loop was not seen to change the dataset between epochs. If it does so later, persistent workers will miss that: then leave persistent_workers off, or use autotune run, which notices.'
  - If your loop changes the dataset in mid-epoch later on, batches that were loaded ahead will miss that.
  advice:
  - 'Loading mostly waits, and what for is unknown: it may be storage, a network or a lock.'
  - Threads would wait in less RAM than workers. If the dataset is thread-safe, try --threads.
  notes:
  - Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it.
  search_seconds: 51.81
  check_seconds: 5.69
  launches: 1
  seed: 0
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 8.84, slowest: 8.541, fastest: 9.142, ram_gb: 0.549, proposed_by: you}
  - {setting: '5 workers, prefetch 2, persistent', family: stock, workers: 5, batches_per_second: 10.19, slowest: 10.19, fastest: 10.19, ram_gb: 0.5965, proposed_by: policy}
  - {setting: '5 pooled workers, prefetch 2', family: pooled, workers: 5, batches_per_second: 7.202, slowest: 7.202, fastest: 7.202, ram_gb: 0.5914, proposed_by: policy}
  - {setting: '2 workers, prefetch 2, persistent', family: stock, workers: 2, batches_per_second: 10.87, slowest: 9.285, fastest: 12.34, ram_gb: 0.5702, proposed_by: policy}
