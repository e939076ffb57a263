# Written by autotune. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 1
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: false
pipeline:
  num_workers: 0
  prefetch_factor: null
  pin_memory: false
  persistent_workers: false
  collation_queue_size: 2
  worker_kind: process
  cache_ram_gb: 0
options: {}
machine:
  os: linux
  wsl: false
  start_method: fork
  cores: 2
  ram_gb: 25.3
  ram_available_gb: 21.3
  shm_free_gb: 25.3
  ranks: 1
  gpus: []
workload:
  name: train
  command:
  - python
  - train.py
  - stream
  - '9999'
  dataset: Repeats
  batch_size: 4
  loader: train.py:24
  loader_id: 66ca800c
  device: cpu
evidence:
  measured: true
  verdict: own_settings_wrong
  baseline:
    setting: no workers
    batches_per_second: 35.69
    ram_gb: 0.5475
    ram_forecast_gb: 0.5475
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  loader:
    setting: 1 worker, prefetch 2
    batches_per_second: 50.05
    ram_gb: 0.5578
    ram_forecast_gb: 0.5615
    gain:
      ratio: 1.402
      low: 1.303
      high: 1.508
      pairs: 3
    settings:
      num_workers: 1
      prefetch_factor: 2
      pin_memory: false
      persistent_workers: false
  pipeline:
    setting: no workers, queue 2
    batches_per_second: 56.84
    ram_gb: 0.5465
    ram_forecast_gb: 0.5465
    gain:
      ratio: 1.593
      low: 1.44
      high: 1.761
      pairs: 3
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
      collation_queue_size: 2
      worker_kind: process
      cache_ram_gb: 0
  ceiling:
    setting: data costs nothing
    batches_per_second: 58.82
  ms_per_batch:
    reading: 7.896
    waiting_for_a_core: 1.448
    sample_cpu: 0.7442
    collate: 0.02843
    step: 17.0
  costly_lines:
  - 99% __iter__, train.py:13 (waiting)
  faults:
  - setting: 2 workers, prefetch 2
    cause: the stream is not sharded between workers, so they repeat each other's samples
    fix: Split the stream in __iter__ by get_worker_info().id and .num_workers.
  unchecked:
  - Trials saw only the stream's start, 17 batches at a time. If it loads in bursts, as at each new shard, real epochs are slower; `autotune run --watch` times them whole.
  advice:
  - 'The step is the limit now over the stream''s start: only a faster model, precision or device will speed this up further.'
  notes:
  - '"Yours" and the gains refer to the nearest sound setting: no workers.'
  - The epoch's length is unknown, so worker restarts are not in these figures.
  - Speeds and gains are for this loader's steps alone.
  search_seconds: 23.6
  check_seconds: 1.744
  launches: 2
  seed: 0
  log: logs/output.log
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 35.75, slowest: 34.99, fastest: 36.97, ram_gb: 0.5475, proposed_by: you}
  - {setting: '1 worker, prefetch 2', family: stock, workers: 1, batches_per_second: 49.77, slowest: 49.1, fastest: 50.97, ram_gb: 0.5578, proposed_by: policy}
  - {setting: 'no workers, queue 2', family: queue, workers: 0, batches_per_second: 57.66, slowest: 56.77, fastest: 60.16, ram_gb: 0.5465, proposed_by: policy}
  - {setting: '1 worker, prefetch 4', family: stock, workers: 1, batches_per_second: 49.02, slowest: 49.02, fastest: 49.02, ram_gb: 0.5576, proposed_by: policy}
