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
  ram_available_gb: 18.6
  shm_free_gb: 25.2
  ranks: 1
  gpus: []
workload:
  name: demo
  model: demo
  data: photos
  dataset: ImageFiles
  samples: 200
  batch_size: 16
  batches_per_epoch: 12
  device: cpu
evidence:
  measured: true
  verdict: no_gain
  baseline:
    setting: no workers
    batches_per_second: 8.556
    epoch_seconds: 1.402
    ram_gb: 0.727
    ram_forecast_gb: 0.727
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  loader:
    setting: no workers
    batches_per_second: 8.556
    epoch_seconds: 1.402
    ram_gb: 0.727
    ram_forecast_gb: 0.727
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  ceiling:
    setting: data costs nothing
    batches_per_second: 15.15
    epoch_seconds: 0.7923
  ms_per_batch:
    waiting_for_a_core: 23.78
    sample_cpu: 9.927
    collate: 0.0879
    step: 66.03
  costly_lines:
  - 23% load, PIL/ImageFile.py:439 (computing)
  - 13% load, PIL/ImageFile.py:425 (computing)
  unchecked:
  - The budget left no time to confirm in a fresh launch; the settings were compared in the first.
  advice:
  - Loading waits for cores that other programs keep busy. Search again when the machine is quiet.
  search_seconds: 33.88
  check_seconds: 1.581
  launches: 1
  seed: 0
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 8.589, slowest: 8.102, fastest: 9.036, ram_gb: 0.727, proposed_by: you}
  - {setting: '1 worker, prefetch 2, persistent', family: stock, workers: 1, batches_per_second: 7.176, slowest: 5.471, fastest: 9.327, ram_gb: 0.7457, proposed_by: policy}
