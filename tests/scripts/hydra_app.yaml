out: ???
sample_sleep: 0.0
step_sleep: 0.0
size: 256
batch_size: 8
epochs: 2
save_every: 50

hydra:
  run:
    dir: ${out}
