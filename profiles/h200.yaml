# A starting point, not measured. To scale it to your machine:
#   autotune suggest --preset h200
format: 1
loader:
  num_workers: 24
  prefetch_factor: 4
  pin_memory: false
pipeline: null
machine:
  ram_gb: 512
  gpus:
  - vram_gb: 141
evidence:
  measured: false
  advice_cache_ram_gb: 380
  advice:
  - With 141 GB of VRAM, SAM-RFI trains SAM2 large at batch size 48.
  notes:
  - The preset's figures are those that the SAM-RFI project publishes for its
    SAM2 training (github.com/preshanth/SAM-RFI).
