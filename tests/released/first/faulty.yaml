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
  ram_available_gb: 21.8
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
    batches_per_second: 35.74
    ram_gb: 0.5427
    ram_forecast_gb: 0.5427
  loader:
    setting: 1 worker, prefetch 2
    batches_per_second: 42.54
    ram_gb: 0.5836
    ram_forecast_gb: 0.5836
    gain:
      ratio: 1.19
      low: 1.084
      high: 1.307
      pairs: 3
  pipeline:
    setting: no workers, queue 2
    batches_per_second: 59.29
    ram_gb: 0.5422
    ram_forecast_gb: 0.5422
    gain:
      ratio: 1.659
      low: 1.565
      high: 1.758
      pairs: 4
  ceiling:
    setting: data costs nothing
    batches_per_second: 57.34
  ms_per_batch:
    reading: 9.27
    sample_cpu: 0.5451
    collate: 0.0356
    step: 17.44
  faults:
  - setting: 2 workers, prefetch 2
    cause: the stream is not sharded between workers, so they repeat each other's samples
    fix: Split the stream in __iter__ by get_worker_info().id and .num_workers.
  advice:
  - 'The step is the limit now: only a faster model, precision or device will speed this up further.'
  notes:
  - '"Yours" and the gains refer to the nearest sound setting: no workers.'
  - The epoch's length is unknown, so worker restarts are not in these figures.
  - Speeds and gains are for training steps; validation and saving take what they took before.
  search_seconds: 52.45
  check_seconds: 3.027
  launches: 3
  seed: 0
  log: logs/output.log
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 35.86, slowest: 35.15, fastest: 36.69, ram_gb: 0.5427}
  - {setting: '1 worker, prefetch 2', family: stock, workers: 1, batches_per_second: 46.56, slowest: 40.74, fastest: 53.28, ram_gb: 0.5836}
  - {setting: 'no workers, queue 2', family: queue, workers: 0, batches_per_second: 59.67, slowest: 58.89, fastest: 61.74, ram_gb: 0.5422}
  - {setting: '1 worker, prefetch 4', family: stock, workers: 1, batches_per_second: 49.61, slowest: 49.11, fastest: 50.08, ram_gb: 0.5802}
