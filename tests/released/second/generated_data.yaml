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
  ram_available_gb: 21.5
  shm_free_gb: 25.3
  ranks: 1
  gpus: []
workload:
  name: demo
  model: demo
  generated_data: true
  dataset: ImageFiles
  samples: 4096
  batch_size: 16
  batches_per_epoch: 256
  device: cpu
evidence:
  measured: true
  verdict: unconfirmed
  baseline:
    setting: no workers
    batches_per_second: 4.846
    epoch_seconds: 52.83
    ram_gb: 0.7281
    ram_forecast_gb: 0.7281
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  loader:
    setting: no workers
    batches_per_second: 4.846
    epoch_seconds: 52.83
    ram_gb: 0.7281
    ram_forecast_gb: 0.7281
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  ceiling:
    setting: data costs nothing
    batches_per_second: 18.78
    epoch_seconds: 13.63
  ended_because: the budget ran out first. Raise --budget.
  ms_per_batch:
    waiting_for_a_core: 89.1
    sample_cpu: 74.19
    collate: 0.1525
    step: 53.26
  costly_lines:
  - 38% load, PIL/ImageFile.py:425 (computing)
  - 24% resize, PIL/Image.py:2440 (computing)
  - 19% copy, PIL/Image.py:1363 (computing)
  advice:
  - Loading waits for cores that other programs keep busy. Search again when the machine is quiet.
  - 'The cores are the limit: loading and the step need about 3 to reach the ceiling, and there are 2. Use more cores, or cheaper decoding.'
  search_seconds: 35.79
  check_seconds: 3.233
  launches: 1
  seed: 0
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 4.846, slowest: 4.846, fastest: 4.846, ram_gb: 0.7281, proposed_by: you}
  - {setting: '4 workers, prefetch 2, persistent', family: stock, workers: 4, batches_per_second: 3.722, slowest: 3.722, fastest: 3.722, ram_gb: 0.7977, proposed_by: policy}
  - {setting: '4 pooled workers, prefetch 2', family: pooled, workers: 4, batches_per_second: 4.079, slowest: 4.079, fastest: 4.079, ram_gb: 0.7946, proposed_by: policy}
