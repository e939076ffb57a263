format: 1
loader: {num_workers: 2}
pipeline: {worker_kind: thread, cache_ram_gb: 1.5}
options: {start_method: spawn, pin_memory: never}
