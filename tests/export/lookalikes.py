"""Small configs in the shape of each trainer's own. A line that starts with + or - is what an export changes."""

from dataclasses import dataclass

LOADER = {"num_workers": 6, "prefetch_factor": 3, "pin_memory": True, "persistent_workers": True}


@dataclass(frozen=True)
class Lookalike:
    trainer: str
    suffix: str
    marked: str

    @property
    def before(self):
        return self._without("+")

    @property
    def after(self):
        return self._without("-")

    def _without(self, mark):
        return "".join(line[1:] + "\n" for line in self.marked.strip("\n").split("\n") if line[0] != mark)


LOOKALIKES = {
    "ai-toolkit": Lookalike("ai-toolkit", ".yaml", """
 ---
 job: extension
 config:
   process:
     - type: 'sd_trainer'
       datasets:
         - folder_path: "/bilder/größe"
           resolution: [ 512, 768 ]  # buckets
+          num_workers: 6
+          prefetch_factor: 3
+          pin_memory: true
         # regularisation
-        - {folder_path: /reg, is_reg: true}
+        - {folder_path: /reg, is_reg: true, num_workers: 6, prefetch_factor: 3, pin_memory: true}
       train:
         lr: 1e-4
"""),
    "ltx-trainer": Lookalike("ltx-trainer", ".yaml", """
 data:
   preprocessed_data_root: "/latents"
-  num_dataloader_workers: 2 # per process
+  num_dataloader_workers: 6 # per process
"""),
    "baskerville": Lookalike("baskerville", ".json", """
 {
   "train": {
     "batch_size": 2,
-    "num_workers" : 4,
+    "num_workers" : 6,
+    "pin_mem" : true,
+    "persistent_workers" : true,
     "num_eval_workers": 1,
     "weight_decay": 1e-4
   },
   "model": {"trunk": []}
 }
"""),
    "gigl in memory": Lookalike("gigl", ".yaml", """
 graph_metadata: {}
 trainer_config:
   command: python -m train
+  trainer_args:
+    sampling_workers_per_process: "6"
"""),
    "gigl tabularized": Lookalike("gigl", ".yaml", """
 taskMetadata: {}
 trainerConfig:
   trainerClsPath: specs.LinkPrediction
   trainerArgs:
-    train_main_num_workers: '10'
+    train_main_num_workers: '6'
+    train_random_negative_num_workers: "6"
     val_main_num_workers: '4'
"""),
    "sam-rfi": Lookalike("sam-rfi", ".yaml", """
 data:
   mask_type: exact_masks
 training:
   model_checkpoint: tiny
-  num_workers: 2
-  pin_memory: no
+  num_workers: 6
+  pin_memory: yes
+  prefetch_factor: 3
+  persistent_workers: true
   val_data_cache_ram_gb: 30
"""),
    "hf-trainer": Lookalike("hf-trainer", ".json", """
 {
   "output_dir": "out",
-  "per_device_train_batch_size": 2
+  "per_device_train_batch_size": 2,
+  "dataloader_num_workers": 6,
+  "dataloader_prefetch_factor": 3,
+  "dataloader_pin_memory": true,
+  "dataloader_persistent_workers": true
 }
"""),
    "llama-factory": Lookalike("llama-factory", ".yaml", """
 model_name_or_path: tiny
 stage: sft
-dataloader_num_workers: "4"
+dataloader_num_workers: 6
+dataloader_prefetch_factor: 3
+dataloader_pin_memory: true
+dataloader_persistent_workers: true
 preprocessing_num_workers: 16
"""),
    "axolotl": Lookalike("axolotl", ".yml", """
 base_model: tiny
 micro_batch_size: 2
-dataloader_num_workers:
+dataloader_num_workers: 6
+dataloader_prefetch_factor: 3
+dataloader_pin_memory: true
 # the end
"""),
    "lightning-cli": Lookalike("lightning-cli", ".yaml", """
 fit:
   trainer: {max_epochs: 1}
   data:
     class_path: Photos
     init_args:
-      num_workers: 1
+      num_workers: 6
       val_num_workers: 1
"""),
    "lightning-cli with a shared count": Lookalike("lightning-cli", ".yaml", """
 trainer: {}
 data:
   dataloaders:
     train:
-      num_workers: &N ${oc.env:N, 4}
+      num_workers: 6
     val:
-      num_workers: *N
+      num_workers: &N ${oc.env:N, 4}
"""),
    "sd-scripts": Lookalike("sd-scripts", ".toml", """
 max_data_loader_n_workers = 1
 [model]
   network_module = "networks.lora"
 [training]
-  max_data_loader_n_workers = 8  # this one wins
+  max_data_loader_n_workers = 6  # this one wins
+  persistent_data_loader_workers = true
   unet_lr = 1e-4
"""),
    "musubi-tuner": Lookalike("musubi-tuner", ".toml", """
 dit = 'C:\\models\\dit.safetensors'
 network_module="networks.lora"
+max_data_loader_n_workers=6
+persistent_data_loader_workers=true
"""),
    "ultralytics": Lookalike("ultralytics", ".yaml", """
 imgsz: 640
 epochs: 3
+workers: 6
"""),
    "timm": Lookalike("timm", ".yml", """
 amp: True
 opt: adamw
 sched: cosine
-workers: 8
+workers: 6
+pin_mem: True
"""),
    "torchtitan": Lookalike("torchtitan", ".toml", """
 [training]
 steps = 10
+
+[training.dataloader]
+num_workers = 6
+prefetch_factor = 3
+pin_memory = true
+persistent_workers = true
 [model]
 flavor = "8B"
"""),
}  # fmt: skip
