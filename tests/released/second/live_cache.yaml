# Written by `autotune run`. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 4
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: false
pipeline:
  num_workers: 4
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: false
  collation_queue_size: 0
  worker_kind: "process"
  cache_ram_gb: 0
options:
  pin_memory: "never"
machine:
  os: "linux"
  wsl: false
  start_method: "fork"
  cores: 2
  ram_gb: 25.3
  ram_available_gb: 21.4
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
  verdict: "tuned_live"
  baseline: {"setting": "no workers", "batches_per_second": 14.52, "epoch_seconds": 4.133, "settings": {"num_workers": 0, "prefetch_factor": null, "pin_memory": false, "persistent_workers": false}}
  pipeline: {"setting": "4 pooled workers, prefetch 2", "batches_per_second": 38.9, "epoch_seconds": 1.542, "settings": {"num_workers": 4, "prefetch_factor": 2, "pin_memory": false, "persistent_workers": false, "collation_queue_size": 0, "worker_kind": "process", "cache_ram_gb": 0}}
  advice: ["Its loading time: 82% __getitem__, train.py:8 (waiting)."]
  search_seconds: 0
  check_seconds: 0
  launches: 0
  seed: 0
