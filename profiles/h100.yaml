# A starting point, not measured. To scale it to your machine:
#   autotune suggest --preset h100
format: 1
loader:
  num_workers: 12
  prefetch_factor: 2
  pin_memory: false
pipeline: null
machine:
  ram_gb: 230
  gpus:
  - vram_gb: 80
evidence:
  measured: false
  advice_cache_ram_gb: 172
  advice:
  - With 80 GB of VRAM, SAM-RFI trains SAM2 large at batch size 16.
  notes:
  - The preset's figures are those that the SAM-RFI project publishes for its
    SAM2 training (github.com/preshanth/SAM-RFI).
