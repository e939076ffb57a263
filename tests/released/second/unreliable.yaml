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
  ram_available_gb: 21.7
  shm_free_gb: 25.3
  ranks: 1
  gpus: []
workload:
  name: more
  command:
  - python
  - more.py
  - writes
  dataset: Busy
  samples: 4000
  batch_size: 4
  batches_per_epoch: 1000
  loader: more.py:21
  loader_id: '53048725'
  device: cpu
  accumulation: 2
evidence:
  measured: true
  verdict: no_gain
  baseline:
    setting: no workers
    batches_per_second: 6.421
    epoch_seconds: 155.7
    ram_gb: 0.6999
    ram_forecast_gb: 0.6999
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  loader:
    setting: no workers
    batches_per_second: 6.421
    epoch_seconds: 155.7
    ram_gb: 0.6999
    ram_forecast_gb: 0.6999
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  ceiling:
    setting: data costs nothing
    batches_per_second: 81.07
    epoch_seconds: 12.34
  unreliable_because: loading keeps writing files, such as features/133-3.pt, and the file guard slowed each write. Search again with --allow-write for them, or use `autotune run`, which
    guards nothing.
  ms_per_batch:
    reading: 64.9
    waiting_for_a_core: 23.63
    sample_cpu: 37.5
    collate: 0.09722
    step: 12.34
  costly_lines:
  - 40% __getitem__, more.py:9 (17% computing, 83% waiting)
  - 37% save, more.py:9 (computing)
  - 12% __getitem__, more.py:10 (31% computing, 69% waiting)
  unchecked:
  - The budget left no time to confirm in a fresh launch; the settings were compared in the first.
  advice:
  - 'Loading mostly waits, and what for is unknown: it may be storage, a network or a lock.'
  - Threads would wait in less RAM than workers. If the dataset is thread-safe, try --threads.
  search_seconds: 67.43
  check_seconds: 7.173
  launches: 1
  seed: 0
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 5.722, slowest: 4.345, fastest: 7.199, ram_gb: 0.6999, proposed_by: you}
  - {setting: '9 workers, prefetch 2, persistent', family: stock, workers: 9, batches_per_second: 5.162, slowest: 4.48, fastest: 6.356, ram_gb: 0.8064, proposed_by: policy}
