"""Generated data and untrained models, each written into an empty folder."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

SAMPLES = 192
_SHARDS = 8
_WORDS = [f"w{number}" for number in range(60)]


def _picture(number: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, (48, 48, 3), dtype=np.uint8))


def pictures(folder: Path) -> None:
    for number in range(SAMPLES):
        (folder / str(number % 2)).mkdir(exist_ok=True)
        _picture(number).save(folder / str(number % 2) / f"{number}.png")


def boxes(folder: Path) -> None:
    for split, count in (("train", SAMPLES), ("val", 8)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for number in range(count):
            _picture(number).save(folder / "images" / split / f"{number}.png")
            (folder / "labels" / split / f"{number}.txt").write_text(f"{number % 2} 0.5 0.5 0.6 0.6\n")
    (folder / "boxes.yaml").write_text("train: images/train\nval: images/val\nnames: [even, odd]\n")
    detector = {"nc": 2, "backbone": [[-1, 1, "Conv", [8, 3, 2]]] * 4, "head": [[[2, 3], 1, "Detect", ["nc"]]]}
    (folder / "detector.yaml").write_text(json.dumps(detector))


def volumes(folder: Path) -> None:
    for number in range(SAMPLES):
        np.save(folder / f"{number}.npy", np.random.default_rng(number).random((12, 12, 12), dtype=np.float32))


def graphs(folder: Path) -> None:
    for number in range(SAMPLES):
        random, nodes = np.random.default_rng(number), 10 + number % 7
        features, edges = random.random((nodes, 4), dtype=np.float32), random.integers(0, nodes, (2, 3 * nodes))
        np.savez(folder / f"{number}.npz", features=features, edges=edges)


def tar_shards(folder: Path) -> None:
    for shard in range(_SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number in range(shard, SAMPLES, _SHARDS):
                _picture(number).save(png := io.BytesIO(), "png")
                for suffix, content in (("png", png.getvalue()), ("cls", str(number).encode())):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def _numbered_pixels(number: int) -> tuple[np.ndarray, int]:
    return np.asarray(_picture(number)), number


def chunks(folder: Path) -> None:
    import litdata

    litdata.optimize(_numbered_pixels, list(range(SAMPLES)), str(folder), chunk_size=SAMPLES // _SHARDS, num_workers=1)


def texts(folder: Path) -> None:
    import tokenizers
    import transformers

    random = np.random.default_rng(0)
    rows = [{"text": " ".join(random.choice(_WORDS, 8 + number % 9))} for number in range(SAMPLES)]
    (folder / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[END]", *_WORDS])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[PAD]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]", eos_token="[END]")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(vocabulary), "pad_token_id": 0}
    for name, model in (
        ("decoder", transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))),
        ("encoder", transformers.BertModel(transformers.BertConfig(**sizes))),
    ):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
