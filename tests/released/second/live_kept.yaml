# Written by `autotune run`. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 0
  prefetch_factor: null
  pin_memory: false
  persistent_workers: false
pipeline: null
options: {}
machine:
  os: "linux"
  wsl: false
  start_method: "fork"
  cores: 2
  ram_gb: 25.3
  ram_available_gb: 21.6
  shm_free_gb: 25.3
  ranks: 1
  gpus: []
workload:
  dataset: "Slow"
  samples: 240
  batch_size: 4
  batches_per_epoch: 60
  loader: "train.py:26"
  loader_id: "713df078"
evidence:
  measured: true
  verdict: "kept_live"
  baseline: {"setting": "no workers", "batches_per_second": 52.75, "epoch_seconds": 1.138, "settings": {"num_workers": 0, "prefetch_factor": null, "pin_memory": false, "persistent_workers": false}}
  advice: ["Its loading time: 88% __getitem__, train.py:8 (84% computing, 16% waiting)."]
  search_seconds: 0
  check_seconds: 0
  launches: 0
  seed: 0
