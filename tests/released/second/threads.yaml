# Written by autotune. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 5
  prefetch_factor: 4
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
  ram_available_gb: 21.2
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
    batches_per_second: 14.03
    epoch_seconds: 4.277
    ram_gb: 0.5477
    ram_forecast_gb: 0.5477
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  loader:
    setting: 5 workers, prefetch 4, persistent
    batches_per_second: 37.11
    epoch_seconds: 1.617
    ram_gb: 0.5958
    ram_forecast_gb: 0.6217
    gain:
      ratio: 2.646
      low: 2.26
      high: 3.097
      pairs: 4
    settings:
      num_workers: 5
      prefetch_factor: 4
      pin_memory: false
      persistent_workers: true
  pipeline:
    setting: 4 threads, prefetch 2, persistent
    batches_per_second: 54.65
    epoch_seconds: 1.098
    ram_gb: 0.5468
    ram_forecast_gb: 0.5468
    gain:
      ratio: 3.896
      low: 3.66
      high: 4.148
      pairs: 4
    settings:
      num_workers: 4
      prefetch_factor: 2
      pin_memory: false
      persistent_workers: true
      collation_queue_size: 0
      worker_kind: thread
      cache_ram_gb: 0
  ceiling:
    setting: data costs nothing
    batches_per_second: 58.38
    epoch_seconds: 1.028
  ms_per_batch:
    reading: 47.08
    sample_cpu: 1.587
    collate: 0.03552
    step: 17.13
  costly_lines:
  - 100% __getitem__, train.py:8 (waiting)
  unchecked:
  - 'Your loop was not seen to change the dataset between epochs. If it does so later, persistent workers will miss that: then leave persistent_workers off, or use autotune run, which notices.'
  - If your loop changes the dataset in mid-epoch later on, batches that were loaded ahead will miss that.
  - 'The loader at train.py:27 costs time too, and was not searched. Nothing could be measured: the budget ran out first. Raise --budget.'
  advice:
  - This loader keeps up.
  - The loader at train.py:27 loads for about 1.7 s a pass under your settings, beside 1.1 s for an epoch here.
  notes:
  - Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it.
  - Speeds and gains are for this loader's steps alone.
  search_seconds: 99.53
  check_seconds: 3.086
  launches: 2
  seed: 0
  log: logs/output.log
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 14.07, slowest: 13.74, fastest: 14.44, ram_gb: 0.5477, proposed_by: you}
  - {setting: '4 workers, prefetch 2, persistent', family: stock, workers: 4, batches_per_second: 39.15, slowest: 39.15, fastest: 39.15, ram_gb: 0.5854, proposed_by: policy}
  - {setting: '4 threads, prefetch 2, persistent', family: threads, workers: 4, batches_per_second: 54.8, slowest: 53.34, fastest: 57.01, ram_gb: 0.5468, proposed_by: policy}
  - {setting: 'no workers, queue 2, cache 0.001 GB', family: queue, workers: 0, batches_per_second: 56.02, slowest: 55.91, fastest: 56.11, ram_gb: 0.5468, proposed_by: cache}
  - {setting: '1 pooled worker, prefetch 2, cache 0.001 GB', family: pooled, workers: 1, batches_per_second: 44.91, slowest: 44.91, fastest: 44.91, ram_gb: 0.5569, proposed_by: cache}
  - {setting: '4 threads, prefetch 2, persistent, cache 0.001 GB', family: threads, workers: 4, batches_per_second: 51.75, slowest: 51.75, fastest: 51.75, ram_gb: 0.5468, proposed_by: cache}
  - {setting: 'no workers, cache 0.001 GB', family: queue, workers: 0, batches_per_second: 46.51, slowest: 46.51, fastest: 46.51, ram_gb: 0.5468, proposed_by: cache}
  - {setting: '4 workers, prefetch 4, persistent', family: stock, workers: 4, batches_per_second: 44.01, slowest: 44.01, fastest: 44.01, ram_gb: 0.586, proposed_by: policy}
  - {setting: '5 workers, prefetch 4, persistent', family: stock, workers: 5, batches_per_second: 39.41, slowest: 33.62, fastest: 49.72, ram_gb: 0.5958, proposed_by: optuna}
  - {setting: '1 worker, prefetch 4, persistent', family: stock, workers: 1, batches_per_second: 18.23, slowest: 18.23, fastest: 18.23, ram_gb: 0.5576, proposed_by: optuna}
  - {setting: '4 threads, prefetch 4, persistent', family: threads, workers: 4, batches_per_second: 53.75, slowest: 53.75, fastest: 53.75, ram_gb: 0.5467, proposed_by: policy}
  - {setting: '5 threads, prefetch 2, persistent, queue 4', family: threads, workers: 5, batches_per_second: 55.18, slowest: 55.18, fastest: 55.18, ram_gb: 0.5467, proposed_by: optuna}
  - {setting: '5 threads, prefetch 2, persistent', family: threads, workers: 5, batches_per_second: 53.07, slowest: 53.07, fastest: 53.07, ram_gb: 0.5468, proposed_by: policy}
  - {setting: '5 threads, prefetch 4, persistent', family: threads, workers: 5, batches_per_second: 55.41, slowest: 55.41, fastest: 55.41, ram_gb: 0.5468, proposed_by: policy}
