"""Write a small classification set as WebDataset shards, for train_from_shards.py.

    python examples/write_shards.py FOLDER

Each shard holds a single class, so only a shuffle that mixes shards can learn from them well.
"""

import io
import sys
import tarfile
from pathlib import Path

import numpy as np

CLASSES, FEATURES, SHARDS, SAMPLES_PER_SHARD = 4, 16, 16, 250


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    centres = random.normal(size=(CLASSES, FEATURES))
    for shard in range(SHARDS):
        label = shard % CLASSES
        with tarfile.open(folder / f"train-{shard:03}.tar", "w") as archive:
            for sample in range(SAMPLES_PER_SHARD):
                point = random.normal(centres[label]).astype("<f4")
                for field, data in {"f32": point.tobytes(), "cls": b"%d" % label}.items():
                    member = tarfile.TarInfo(f"{shard:03}-{sample:04}.{field}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
