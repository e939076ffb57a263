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
  ram_available_gb: 19.7
  shm_free_gb: 25.3
  ranks: 2
  gpus: []
workload:
  name: more
  command:
  - torchrun
  - --master-addr
  - 127.0.0.1
  - --master-port
  - '29612'
  - --nproc-per-node
  - '2'
  - more.py
  - ranks
  dataset: Busy
  samples: 160
  batch_size: 4
  batches_per_epoch: 40
  loader: more.py:21
  loader_id: '53048725'
  device: cpu
  ranks: 2
  accumulation: 2
evidence:
  measured: true
  verdict: faster
  baseline:
    setting: no workers
    batches_per_second: 15.49
    epoch_seconds: 2.582
    ram_gb: 1.387
    ram_forecast_gb: 1.387
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  loader:
    setting: 3 workers, prefetch 2, persistent
    batches_per_second: 27.13
    epoch_seconds: 1.474
    ram_gb: 1.47
    ram_forecast_gb: 1.481
    gain:
      ratio: 1.751
      low: 1.447
      high: 2.12
      pairs: 6
    settings:
      num_workers: 3
      prefetch_factor: 2
      pin_memory: false
      persistent_workers: true
  ceiling:
    setting: data costs nothing
    batches_per_second: 45.88
    epoch_seconds: 0.8719
  ms_per_batch:
    reading: 39.28
    sample_cpu: 1.146
    collate: 0.03745
    step: 21.8
  costly_lines:
  - 99% __getitem__, more.py:11 (waiting)
  unchecked:
  - 'Your loop was not seen to change the dataset between epochs. If it does so later, persistent workers will miss that: then leave persistent_workers off, or use autotune run, which notices.'
  - If your loop changes the dataset in mid-epoch later on, batches that were loaded ahead will miss that.
  advice:
  - 'Loading mostly waits, and what for is unknown: it may be storage, a network or a lock.'
  - Threads would wait in less RAM than workers. If the dataset is thread-safe, try --threads.
  notes:
  - Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it.
  search_seconds: 67.69
  check_seconds: 2.383
  launches: 1
  seed: 0
  log: logs/output.log
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 15.47, slowest: 14.51, fastest: 16.04, ram_gb: 1.387, proposed_by: you}
  - {setting: '3 workers, prefetch 2, persistent', family: stock, workers: 3, batches_per_second: 26.66, slowest: 21.36, fastest: 31.51, ram_gb: 1.47, proposed_by: policy}
  - {setting: '3 pooled workers, prefetch 2', family: pooled, workers: 3, batches_per_second: 23.47, slowest: 23.47, fastest: 23.47, ram_gb: 1.456, proposed_by: policy}
