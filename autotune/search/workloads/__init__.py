"""What `--model` names. `spec` needs no torch and runs in the supervisor; `build` runs in the trial process."""
