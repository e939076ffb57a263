# A starting point, not measured. To scale it to your machine:
#   autotune suggest --preset gtx1080ti
format: 1
loader:
  num_workers: 4
  prefetch_factor: 2
  pin_memory: false
pipeline: null
machine:
  ram_gb: 64
  gpus:
  - vram_gb: 11
evidence:
  measured: false
  advice_cache_ram_gb: 40
  advice:
  - With 11 GB of VRAM, SAM-RFI trains SAM2 tiny at batch size 4.
  notes:
  - The preset's figures are those that the SAM-RFI project publishes for its
    SAM2 training (github.com/preshanth/SAM-RFI).
