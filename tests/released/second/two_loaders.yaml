# Written by autotune. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 2
  prefetch_factor: 4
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
  ram_available_gb: 21.3
  shm_free_gb: 25.2
  ranks: 1
  gpus: []
workload:
  name: train
  command:
  - python
  - train.py
  - two
  - '9999'
  dataset: Slow
  samples: 240
  batch_size: 4
  batches_per_epoch: 60
  loader: train.py:26
  loader_id: 713df078
  device: cpu
  other_loaders:
    40953f1b:
      loader:
        num_workers: 8
        prefetch_factor: 4
        pin_memory: false
        persistent_workers: true
      workload:
        dataset: Slow
        samples: 120
        batch_size: 4
        batches_per_epoch: 30
        loader: train.py:27
        loader_id: 40953f1b
      evidence:
        measured: true
        verdict: faster
        baseline:
          setting: no workers
          batches_per_second: 15.81
          epoch_seconds: 1.898
          ram_gb: 0.5472
          ram_forecast_gb: 0.5769
          settings:
            num_workers: 0
            prefetch_factor: null
            pin_memory: false
            persistent_workers: false
        loader:
          setting: 8 workers, prefetch 4, persistent
          batches_per_second: 45.51
          epoch_seconds: 0.6592
          ram_gb: 0.6234
          ram_forecast_gb: 0.697
          gain:
            ratio: 2.879
            low: 2.483
            high: 3.338
            pairs: 3
          settings:
            num_workers: 8
            prefetch_factor: 4
            pin_memory: false
            persistent_workers: true
        ceiling:
          setting: data costs nothing
          batches_per_second: 84.31
          epoch_seconds: 0.3558
        ms_per_batch:
          reading: 47.21
          sample_cpu: 0.7352
          collate: 0.01134
          step: 11.86
        costly_lines:
        - 99% __getitem__, train.py:8 (waiting)
        unchecked:
        - 'Your loop was not seen to change the dataset between epochs. If it does so later, persistent workers will miss that: then leave persistent_workers off, or use autotune run, which notices.'
        - If your loop changes the dataset in mid-epoch later on, batches that were loaded ahead will miss that.
        advice:
        - 'Loading mostly waits, and what for is unknown: it may be storage, a network or a lock.'
        - Threads would wait in less RAM than workers. If the dataset is thread-safe, try --threads.
        - '--cache would keep whole samples in about 33 kB of RAM, and spare 99% of the loading: its batches up to 1.8x as fast from the second epoch (an estimate).'
        notes:
        - Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it.
        - Speeds and gains are for this loader's steps alone.
        search_seconds: 0
        check_seconds: 2.765
        launches: 0
        seed: 0
        trials:
        - {setting: no workers, family: stock, workers: 0, batches_per_second: 15.53, slowest: 14.77, fastest: 15.87, ram_gb: 0.5472, proposed_by: you}
        - {setting: '6 workers, prefetch 2, persistent', family: stock, workers: 6, batches_per_second: 33.17, slowest: 33.17, fastest: 33.17, ram_gb: 0.605, proposed_by: policy}
        - {setting: '6 pooled workers, prefetch 2', family: pooled, workers: 6, batches_per_second: 21.34, slowest: 21.34, fastest: 21.34, ram_gb: 0.5959, proposed_by: policy}
        - {setting: '7 workers, prefetch 2, persistent', family: stock, workers: 7, batches_per_second: 36.17, slowest: 36.17, fastest: 36.17, ram_gb: 0.6144, proposed_by: policy}
        - {setting: '7 workers, prefetch 4, persistent', family: stock, workers: 7, batches_per_second: 38.33, slowest: 38.33, fastest: 38.33, ram_gb: 0.6143, proposed_by: policy}
        - {setting: '8 workers, prefetch 4, persistent', family: stock, workers: 8, batches_per_second: 46.59, slowest: 42.93, fastest: 50.34, ram_gb: 0.6234, proposed_by: policy}
evidence:
  measured: true
  verdict: faster
  baseline:
    setting: no workers
    batches_per_second: 13.83
    epoch_seconds: 4.339
    ram_gb: 0.5795
    ram_forecast_gb: 0.5795
    settings:
      num_workers: 0
      prefetch_factor: null
      pin_memory: false
      persistent_workers: false
  loader:
    setting: 2 workers, prefetch 4, persistent
    batches_per_second: 34.34
    epoch_seconds: 1.747
    ram_gb: 0.5673
    ram_forecast_gb: 0.5769
    gain:
      ratio: 2.483
      low: 2.146
      high: 2.874
      pairs: 3
    settings:
      num_workers: 2
      prefetch_factor: 4
      pin_memory: false
      persistent_workers: true
  ceiling:
    setting: data costs nothing
    batches_per_second: 54.46
    epoch_seconds: 1.102
  ms_per_batch:
    reading: 46.2
    sample_cpu: 1.359
    collate: 0.01875
    step: 18.36
  costly_lines:
  - 100% __getitem__, train.py:8 (waiting)
  unchecked:
  - 'Your loop was not seen to change the dataset between epochs. If it does so later, persistent workers will miss that: then leave persistent_workers off, or use autotune run, which notices.'
  - If your loop changes the dataset in mid-epoch later on, batches that were loaded ahead will miss that.
  advice:
  - 'Loading mostly waits, and what for is unknown: it may be storage, a network or a lock.'
  - The loader at train.py:27 loads for about 1.5 s a pass under your settings, beside 1.7 s for an epoch here.
  - Threads would wait in less RAM than workers. If the dataset is thread-safe, try --threads.
  notes:
  - Switching persistent_workers by hand changes a seeded shuffle from epoch 2; wrap and run keep it.
  - Speeds and gains are for this loader's steps alone.
  search_seconds: 117.2
  check_seconds: 2.619
  launches: 2
  seed: 0
  log: logs/output.log
  trials:
  - {setting: no workers, family: stock, workers: 0, batches_per_second: 13.79, slowest: 13.64, fastest: 14.01, ram_gb: 0.5795, proposed_by: you}
  - {setting: '4 workers, prefetch 2, persistent', family: stock, workers: 4, batches_per_second: 32.21, slowest: 28.45, fastest: 35.32, ram_gb: 0.5853, proposed_by: policy}
  - {setting: '4 pooled workers, prefetch 2', family: pooled, workers: 4, batches_per_second: 28.85, slowest: 27.61, fastest: 29.51, ram_gb: 0.5802, proposed_by: policy}
  - {setting: '4 workers, prefetch 4, persistent', family: stock, workers: 4, batches_per_second: 31.75, slowest: 31.75, fastest: 31.75, ram_gb: 0.586, proposed_by: policy}
  - {setting: '2 workers, prefetch 4, persistent', family: stock, workers: 2, batches_per_second: 34.37, slowest: 32.72, fastest: 35.86, ram_gb: 0.5673, proposed_by: optuna}
  - {setting: '4 pooled workers, prefetch 4, queue 4', family: pooled, workers: 4, batches_per_second: 28.94, slowest: 28.94, fastest: 28.94, ram_gb: 0.5807, proposed_by: optuna}
  - {setting: '4 pooled workers, prefetch 2, queue 2', family: pooled, workers: 4, batches_per_second: 29.46, slowest: 29.46, fastest: 29.46, ram_gb: 0.5802, proposed_by: policy}
  - {setting: '4 pooled workers, prefetch 4', family: pooled, workers: 4, batches_per_second: 29.57, slowest: 29.36, fastest: 29.68, ram_gb: 0.5799, proposed_by: policy}
