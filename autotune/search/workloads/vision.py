"""Image classifiers: the demo, torchvision's and timm's. Weights are random, since a step costs the same."""

import difflib
from importlib.util import find_spec

import torch
from torch import nn

from autotune.errors import AutotuneError
from autotune.search.workloads.generated import generated_images
from autotune.search.workloads.image_folder import labelled_images
from autotune.search.workloads.images import ImageFiles
from autotune.search.workloads.spec import FORMS, WorkloadSpec, install_command
from autotune.search.workloads.training import Workload, best_device, plain_loader, training_step

_DEMO_SIDE_PIXELS = 64
_DEMO_BATCH_SIZE = 16
_CPU_BATCH_SIZE = 8
_ACCELERATOR_BATCH_SIZE = 32
_GENERATED_REPEATS = 32  # an epoch long enough that restarting workers is not most of it


def build_classifier(spec: WorkloadSpec) -> Workload:
    device = best_device()
    samples = labelled_images(spec.data_path) if spec.data_path else generated_images() * _GENERATED_REPEATS
    classes = max(2, 1 + max(label for _, label in samples))  # with one class the loss is always zero
    batch_size = _CPU_BATCH_SIZE if device.type == "cpu" else _ACCELERATOR_BATCH_SIZE
    if spec.kind == "demo":
        # This model is too small to gain from more, and idle threads would spin on the workers' cores.
        torch.set_num_threads(1)
        model, side_pixels, batch_size = _small_cnn(classes), _DEMO_SIDE_PIXELS, _DEMO_BATCH_SIZE
    else:
        model, side_pixels = _named_model(spec, classes)
    model.to(device).train()

    def loss_of(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        output = model(images)
        heads = output if isinstance(output, tuple) else (output,)  # Inception and GoogLeNet train several
        return torch.stack([nn.functional.cross_entropy(head, labels) for head in heads if head is not None]).sum()

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    loader = plain_loader(ImageFiles(samples, side_pixels), len(samples), batch_size)
    return loader, training_step(optimizer, device, loss_of)


def _small_cnn(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels_in, channels_out in ((3, 16), (16, 32), (32, 64)):
        layers += [
            nn.Conv2d(channels_in, channels_out, 3, stride=2, padding=1),
            nn.BatchNorm2d(channels_out),
            nn.ReLU(),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def _named_model(spec: WorkloadSpec, classes: int) -> tuple[nn.Module, int]:
    """Return the model and the side of its input in pixels."""
    name, known = spec.target, []
    if spec.kind == "vision" and find_spec("torchvision"):
        from torchvision import models

        known += models.list_models(module=models)
        if name.lower() in known:
            model = models.get_model(name, num_classes=classes)
            published_side = models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
            return model, getattr(model, "image_size", published_side)
    if find_spec("timm"):
        import timm

        known += timm.list_models()
        if timm.is_model(name):
            try:
                model = timm.create_model(name, num_classes=classes, in_chans=3)
            except RuntimeError as error:
                tags = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")[:3])
                raise AutotuneError(f"timm cannot make {name}: {error} Leave out the tag, or try {tags}.") from None
            return model, model.pretrained_cfg.get("input_size", (224,))[-1]
    remedy = FORMS
    if close := difflib.get_close_matches(name, dict.fromkeys(known), n=3):
        remedy = f"Did you mean {' or '.join(close)}?"
    if not find_spec("timm"):
        remedy += f" For timm's models: {install_command('timm')}"
    raise AutotuneError(f"No image classifier is named {name!r}. {remedy}")
