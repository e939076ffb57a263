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
  - '29611'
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
    batches_per_second: 16.26
    epoch_seconds: 2.46
    ram_gb: 1.382
    ram_forecast_gb: 1.382
  loader:
    setting: 3 workers, prefetch 2, persistent
    batches_per_second: 26.82
    epoch_seconds: 1.492
    ram_gb: 1.46
    ram_forecast_gb: 1.476
    gain:
      ratio: 1.649
      low: 1.348
      high: 2.017
      pairs: 6
  ceiling:
    setting: data costs nothing
    batches_per_second: 47.98
    epoch_seconds: 0.8337
  ms_per_batch:
    reading: 42.4
    sample_cpu: 0.7621
    collate: 0.08571
    step: 20.84
  unchecked:
  - The budget left no time to confirm in a fresh launch; the pairs ran in the first.
  advice:
  - Loading mostly waits for storage. Copy the data to a local disk, or read it in larger pieces.
  - Loading mostly waits, which threads do in less RAM. If the dataset is thread-safe, try --threads.
  notes:
  - Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it.
  search_seconds: 70.81
  check_seconds: 1.671
  launches: 1
  seed: 0
  log: logs/output.log
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 16.13, slowest: 15.05, fastest: 17.34, ram_gb: 1.382}
  - {setting: '3 workers, prefetch 2, persistent', family: stock, workers: 3, batches_per_second: 23.55, slowest: 19.64, fastest: 33.23, ram_gb: 1.46}
  - {setting: 'no workers, queue 2', family: queue, workers: 0, batches_per_second: 21.47, slowest: 21.17, fastest: 22.04, ram_gb: 1.385}
