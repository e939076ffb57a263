# Written by `autotune run`. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 2
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: false
pipeline:
  num_workers: 2
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: false
  collation_queue_size: 0
  worker_kind: "process"
  cache_ram_gb: 0
  cap_native_threads: true
options: {}
machine:
  os: "linux"
  wsl: false
  start_method: "fork"
  cores: 2
  ram_gb: 25.3
  ram_available_gb: 21.5
  shm_free_gb: 25.3
  ranks: 1
  gpus: []
workload:
  dataset: "Sums"
  samples: 240
  batch_size: 2
  batches_per_epoch: 120
  loader: "train.py:25"
  loader_id: "52b527e0"
evidence:
  measured: true
  verdict: "tuned_live"
  baseline: {"setting": "2 workers, prefetch 2", "batches_per_second": 3.178, "epoch_seconds": 37.76, "settings": {"num_workers": 2, "prefetch_factor": 2, "pin_memory": false, "persistent_workers": false}}
  pipeline: {"setting": "2 pooled workers, prefetch 2, native threads capped", "batches_per_second": 29.75, "epoch_seconds": 4.033, "settings": {"num_workers": 2, "prefetch_factor": 2, "pin_memory": false, "persistent_workers": false, "collation_queue_size": 0, "worker_kind": "process", "cache_ram_gb": 0, "cap_native_threads": true}}
  advice: ["autotune's workers ran native libraries on one thread. For a stock DataLoader, put in its worker_init_fn: import os, sys, threadpoolctl; threadpoolctl.threadpool_limits(1); os.environ[\"TOKENIZERS_PARALLELISM\"] = \"false\"; \"cv2\" in sys.modules and sys.modules[\"cv2\"].setNumThreads(0)", "Its loading time: 100% __getitem__, train.py:19 (computing)."]
  search_seconds: 0
  check_seconds: 0
  launches: 0
  seed: 0
