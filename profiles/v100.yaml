# A starting point, not measured. To scale it to your machine:
#   autotune suggest --preset v100
format: 1
loader:
  num_workers: 8
  prefetch_factor: 2
  pin_memory: false
pipeline: null
machine:
  ram_gb: 128
  gpus:
  - vram_gb: 32
evidence:
  measured: false
  advice_cache_ram_gb: 80
  advice:
  - With 32 GB of VRAM, SAM-RFI trains SAM2 base_plus at batch size 12.
  notes:
  - The preset's figures are those that the SAM-RFI project publishes for its
    SAM2 training (github.com/preshanth/SAM-RFI).
