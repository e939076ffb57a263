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
  ram_available_gb: 18.9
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
    batches_per_second: 13.19
    epoch_seconds: 4.549
    ram_gb: 0.5476
    ram_forecast_gb: 0.5476
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  loader:
    setting: no workers
    batches_per_second: 13.19
    epoch_seconds: 4.549
    ram_gb: 0.5476
    ram_forecast_gb: 0.5476
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  ceiling:
    setting: data costs nothing
    batches_per_second: 54.26
    epoch_seconds: 1.106
  best_unconfirmed:
    setting: 4 workers, prefetch 2, persistent
    batches_per_second: 32.94
    epoch_seconds: 1.821
    ram_gb: 0.5861
    ram_forecast_gb: 0.6066
    settings:
      num_workers: 4
      prefetch_factor: 2
      pin_memory: false
      persistent_workers: true
  ended_because: the budget ran out first. Raise --budget.
  ms_per_batch:
    reading: 47.16
    sample_cpu: 1.237
    collate: 0.0241
    step: 18.43
  costly_lines:
  - 100% __getitem__, train.py:8 (waiting)
  unchecked:
  - The loader at train.py:27 costs time too, and was not searched. Raise --budget.
  advice:
  - 'Loading mostly waits, and what for is unknown: it may be storage, a network or a lock.'
  - The loader at train.py:27 loads for about 1.5 s a pass under your settings, beside 4.5 s for an epoch here.
  - Threads would wait in less RAM than workers. If the dataset is thread-safe, try --threads.
  notes:
  - Speeds and gains are for this loader's steps alone.
  search_seconds: 25.85
  check_seconds: 1.717
  launches: 1
  seed: 0
  log: logs/output.log
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 13.49, slowest: 13.07, fastest: 13.91, ram_gb: 0.5476, proposed_by: you}
  - {setting: '4 workers, prefetch 2, persistent', family: stock, workers: 4, batches_per_second: 32.94, slowest: 28.37, fastest: 36.62, ram_gb: 0.5861, proposed_by: policy}
