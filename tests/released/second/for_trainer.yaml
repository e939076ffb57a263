# Written by autotune. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 5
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
  ram_available_gb: 21.4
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
  trainer: sam-rfi
evidence:
  measured: true
  verdict: faster
  baseline:
    setting: no workers
    batches_per_second: 14.47
    epoch_seconds: 4.145
    ram_gb: 0.5477
    ram_forecast_gb: 0.5477
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  loader:
    setting: 5 workers, prefetch 2, persistent
    batches_per_second: 44.96
    epoch_seconds: 1.334
    ram_gb: 0.608
    ram_forecast_gb: 0.6217
    gain:
      ratio: 3.106
      low: 2.745
      high: 3.515
      pairs: 3
    settings:
      num_workers: 5
      prefetch_factor: 2
      pin_memory: false
      persistent_workers: true
  ceiling:
    setting: data costs nothing
    batches_per_second: 60.04
    epoch_seconds: 0.9993
  advice_cache_ram_gb: 0.001
  ms_per_batch:
    reading: 47.73
    sample_cpu: 0.7687
    collate: 0.02263
    step: 16.65
  costly_lines:
  - 100% __getitem__, train.py:8 (waiting)
  unchecked:
  - 'Your loop was not seen to change the dataset between epochs. If it does so later, persistent workers will miss that: then leave persistent_workers off, or use autotune run, which notices.'
  - If your loop changes the dataset in mid-epoch later on, batches that were loaded ahead will miss that.
  - 'The loader at train.py:27 costs time too, and was not searched. Nothing could be measured: the budget ran out first. Raise --budget.'
  advice:
  - 'Loading mostly waits, and what for is unknown: it may be storage, a network or a lock.'
  - The loader at train.py:27 loads for about 1.5 s a pass under your settings, beside 1.3 s for an epoch here.
  notes:
  - Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it.
  - Speeds and gains are for this loader's steps alone.
  search_seconds: 69.52
  check_seconds: 1.702
  launches: 2
  seed: 0
  log: logs/output.log
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 14.43, slowest: 14.16, fastest: 14.69, ram_gb: 0.5477, proposed_by: you}
  - {setting: '4 workers, prefetch 2, persistent', family: stock, workers: 4, batches_per_second: 45.83, slowest: 45.09, fastest: 46.76, ram_gb: 0.5857, proposed_by: policy}
  - {setting: '4 workers, prefetch 4, persistent', family: stock, workers: 4, batches_per_second: 42.87, slowest: 42.87, fastest: 42.87, ram_gb: 0.5859, proposed_by: policy}
  - {setting: '5 workers, prefetch 2, persistent', family: stock, workers: 5, batches_per_second: 46.42, slowest: 43.54, fastest: 48.92, ram_gb: 0.608, proposed_by: optuna}
  - {setting: '5 workers, prefetch 4, persistent', family: stock, workers: 5, batches_per_second: 47.12, slowest: 47.12, fastest: 47.12, ram_gb: 0.5929, proposed_by: optuna}
