# A starting point, not measured, for Windows with little VRAM to spare.
format: 1
loader:
  num_workers: 0
  prefetch_factor: null
  pin_memory: false
  persistent_workers: false
pipeline: null
evidence:
  measured: false
  advice:
  - Leave pinning off while VRAM is nearly full. One Windows user saw steps go
    from 1.5 s to over 20 s with it on.
  notes:
  - On Windows each worker imports torch and copies the dataset, so this preset
    starts none.
