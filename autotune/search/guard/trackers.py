"""The environment that keeps a search out of experiment trackers and model hubs."""

TRACKERS_OFF: dict[str, str] = {
    "WANDB_MODE": "disabled",  # not WANDB_DISABLED: with it, Transformers refuses `report_to="wandb"`
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "DISABLED",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "DVCLIVE_TEST": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # HF_HUB_OFFLINE would also break downloads and streamed datasets; `savers` stops uploads instead.
}
