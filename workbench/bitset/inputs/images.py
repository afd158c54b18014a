"""A set of images that is read as it is used."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from workbench.bitset.graph.network import Classifier
from workbench.bitset.inputs import labels as labelling
from workbench.bitset.inputs.pictures import Preprocessing, decode
from workbench.bitset.inputs.stores import Store
from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path

Preprocess = Callable[[Image.Image], Tensor]
_SUFFIXES = (
    ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .jxl "
    ".pbm .pgm .png .pnm .ppm .tga .tif .tiff .webp"
)
_USUAL_SIDES = (224, 32, 28, 64)


@dataclass(frozen=True)
class Images:
    """Get one from `open_images`. `indices` are places in the source, and `labels` go with them."""

    _source: Any  # a Store, or a sequence of tensors, arrays or Pillow images
    _names: Sequence[str]
    indices: list[int]
    labels: Tensor | None

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, positions: Sequence[int]) -> "Images":
        labels = None if self.labels is None else self.labels[list(positions)]
        return replace(self, indices=[self.indices[position] for position in positions], labels=labels)

    def split(self, count: int, seed: int) -> tuple["Images", "Images"]:
        """`count` images at random, and the rest, each in their order."""
        shuffled = np.random.default_rng(seed).permutation(len(self)).tolist()
        return self.take(sorted(shuffled[:count])), self.take(sorted(shuffled[count:]))

    def stream(self) -> Iterator[tuple[int, str, Any]]:
        """Each image's position, name and undecoded content, in any order."""
        if isinstance(self._source, Store):
            positions = {self._names[index]: position for position, index in enumerate(self.indices)}
            for name, content in self._source.read(positions):
                yield positions[name], self._source.title(name), content
        else:
            for position, index in enumerate(self.indices):
                yield position, f"Image {index}", self._source[index]

    @property
    def needs_preprocessing(self) -> bool:
        return isinstance(self._source, Store) or isinstance(self._source[0], Image.Image)


def open_images(source: Any, labels: Any = None) -> Images:
    """List the images of a tensor, an array, a list, a folder or an archive. None is decoded yet."""
    if isinstance(source, Images):
        if labels is None:
            return source
        return replace(
            source, labels=None if labels is False else labelling.from_sequence(labels, len(source))
        )
    names: list[str] = []
    if isinstance(source, str | os.PathLike):
        source = Store(source)
        names = [name for name in source.names if PurePosixPath(name).suffix.lower() in _SUFFIXES.split()]
        if not names:
            raise WorkbenchError(f"{source.path} holds no images ({_SUFFIXES}).")
    elif not isinstance(source, Tensor | np.ndarray | list | tuple):
        raise WorkbenchError(
            f"Images are a tensor, a list, a folder or an archive, not a {type(source).__name__}."
        )
    elif getattr(source, "ndim", 2) < 2 or not len(source):
        raise WorkbenchError("There are no images: the first dimension must count one or more of them.")
    elif isinstance(source[0], str | os.PathLike):
        raise WorkbenchError("For files, pass their folder, or a list of the images that Pillow opened.")
    elif len(source) == 2 and getattr(source[1], "ndim", 0) < getattr(source[0], "ndim", 0):
        raise WorkbenchError("Pass labels apart from their images, as labels= or calibration_labels=.")
    count = len(names or source)
    if labels is None or labels is False:
        found = labelling.from_store(source, names) if names and labels is None else None
    elif not isinstance(labels, str | os.PathLike):
        found = labelling.from_sequence(labels, count)
    elif not names:
        raise WorkbenchError("Images that are not files need their labels as a sequence of class numbers.")
    else:
        found = (
            labelling.from_folders(names)
            if labels == "folders"
            else labelling.from_table(input_path(labels), names)
        )
    return Images(source, names, list(range(count)), found)


def as_tensor(
    name: str, content: Any, preprocess: Preprocess | None, shape: tuple[int, ...] | None
) -> Tensor:
    """One image as float32. Tensors are taken as they are, and pictures go through `preprocess`."""
    if preprocess and isinstance(content, bytes | Image.Image):
        content = preprocess(decode(name, content))
    if isinstance(content, np.ndarray) and content.dtype.kind in "biuf":
        content = torch.from_numpy(content.copy())
    if not isinstance(content, Tensor) or not content.is_floating_point():
        kind = getattr(content, "dtype", type(content).__name__)
        raise WorkbenchError(f"{name} is {kind}, not a floating-point tensor scaled as the model expects.")
    image = content.detach().to("cpu", torch.float32).contiguous()
    if shape is not None and tuple(image.shape) != shape:
        raise WorkbenchError(f"{name} has the shape {tuple(image.shape)}, but the first has {shape}.")
    if not np.isfinite(image.numpy()).all():
        raise WorkbenchError(f"{name} holds NaN or infinity.")
    return image


def guess_preprocessing(classifier: Classifier, images: Images) -> Preprocessing:
    """The first that the model takes: the images' own size if they are small, then the usual ones."""
    sizes = [decode(name, content).size for _, name, content in images.split(32, 0)[0].stream()]
    (width, height), count = Counter(sizes).most_common(1)[0]
    if 2 * count <= len(sizes):
        width = height = int(np.median([min(size) for size in sizes]))
    own = [(height, width)] if max(height, width) <= 1024 else []
    candidates: list[Any] = [*own, *_USUAL_SIDES] if min(height, width) < 224 else [*_USUAL_SIDES, *own]
    failures = []
    for size in candidates:
        for preprocessing in _in_colour_and_grey(size):
            try:
                classifier.on_one(preprocessing(Image.new("RGB", (width, height))))
                return preprocessing
            except WorkbenchError as error:
                failures.append(error)
    raise WorkbenchError(
        f"{failures[0]} Say what it takes with preprocess=bitset.Preprocessing(size, mean, std)."
    )


def like_shape(shape: tuple[int, ...]) -> Preprocessing:
    """For files that are evaluated after a calibration on tensors."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise WorkbenchError(
            f"Pass preprocess=, a function from a Pillow image to a tensor of shape {shape}."
        )
    return _in_colour_and_grey((shape[1], shape[2]))[shape[0] == 1]


def _in_colour_and_grey(size: int | tuple[int, int]) -> tuple[Preprocessing, Preprocessing]:
    return Preprocessing(size), Preprocessing(size, (0.0,), (1.0,))
