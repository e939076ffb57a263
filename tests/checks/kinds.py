from autotune.tuning.settings import Settings

WORKERS = Settings().updated(num_workers=2)
PERSISTENT = WORKERS.updated(persistent_workers=True)
POOLED = PERSISTENT.updated(stock=False)
QUEUE = Settings(collation_queue_size=1, stock=False)
CACHE = Settings(cache_ram_gb=1, stock=False)
