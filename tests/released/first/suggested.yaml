# Written by autotune. `autotune show FILE` explains it.
format: 1
loader:
  num_workers: 1
  prefetch_factor: 3
  pin_memory: false
pipeline: null
options: {}
machine:
  os: linux
  wsl: false
  start_method: fork
  cores: 2
  ram_gb: 25.3
  ram_available_gb: 21.9
  shm_free_gb: 25.3
  ranks: 1
  gpus: []
workload: {}
evidence:
  measured: false
  preset: a100
  advice:
  - With 80 GB of VRAM, SAM-RFI trains SAM2 large at batch size 24.
  - If your trainer can cache data in RAM, give it up to 16 GB.
  advice_cache_ram_gb: 16
  notes:
  - Based on the a100 preset; nothing was measured.
  - Cut from 16 workers to 1 to fit 2 cores.
  - The preset's figures are those that the SAM-RFI project publishes for its SAM2 training (github.com/preshanth/SAM-RFI).
