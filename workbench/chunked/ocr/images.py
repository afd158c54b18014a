"""Any image that a user brings, as the upright 8-bit BGR array that the models were trained on."""

import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.core.files import input_path

MAX_PIXELS = 150_000_000


def load_bgr(image: Any, name: str = "The image") -> np.ndarray:
    """From a path, a file's bytes, a Pillow image, or an array: grey, RGB or RGBA."""
    if isinstance(image, str | os.PathLike):
        image = input_path(image)
        name = f"{name} ({image})"
    try:
        pixels = image if isinstance(image, np.ndarray) else _decoded(image, name)
        return _as_bgr(_as_bytes(_checked_shape(pixels)))
    except WorkbenchError as error:
        raise WorkbenchError(f"{name} {error}.") from None


def _decoded(image: Any, name: str) -> np.ndarray:
    pillow = require("PIL.Image", "chunked")
    if not isinstance(image, Path | bytes | pillow.Image):
        raise WorkbenchError(f"is a {type(image).__name__}, not a path, bytes, a Pillow image or an array")
    try:
        if isinstance(image, pillow.Image):
            return _upright_pixels(image)
        with pillow.open(io.BytesIO(image) if isinstance(image, bytes) else image) as opened:
            if opened.format == "TIFF" and opened.n_frames > 1:
                warnings.warn(f"{name} has {opened.n_frames} pages; only the first is read.", stacklevel=4)
            return _upright_pixels(opened)
    except WorkbenchError:
        raise
    except pillow.UnidentifiedImageError as error:
        raise WorkbenchError("is damaged or is not an image") from error
    except Exception as error:  # Pillow's decoders raise many kinds
        raise WorkbenchError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _upright_pixels(image: Any) -> np.ndarray:
    _check_size(image.height, image.width)
    image = require("PIL.ImageOps", "chunked").exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # converting would clip these at 255
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise WorkbenchError(f"is {width} x {height} pixels; it must have from 1 to {MAX_PIXELS:,}")


def _checked_shape(pixels: np.ndarray) -> np.ndarray:
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4:
        raise WorkbenchError(f"has shape {pixels.shape}, not (height, width) or (height, width, channels)")
    _check_size(*pixels.shape[:2])
    return pixels


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Other types are scaled from the smallest usual range that holds them: 0..1, 0..255, or their own."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf" or not np.isfinite(pixels).all() or pixels.min() < 0:
        raise WorkbenchError("must hold finite numbers of 0 or more")
    brightest = float(pixels.max())
    white = 1 if brightest <= 1 else max(255, brightest)
    return (pixels.astype(np.float32) * (255 / white)).round().astype(np.uint8)


def _as_bgr(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] in (2, 4):
        pixels = _flattened(pixels[..., :-1], pixels[..., -1:])
    code = "COLOR_GRAY2BGR" if pixels.shape[2] == 1 else "COLOR_RGB2BGR"
    cv2 = require("cv2", "chunked")
    return cv2.cvtColor(np.ascontiguousarray(pixels), getattr(cv2, code))


def _flattened(colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """On white, unless what is drawn is sparse and light: that is white lettering, and goes on black."""
    opacity = alpha.astype(np.float32) / 255
    drawn = colour * opacity
    coverage = float(opacity.mean())
    is_light_lettering = 0 < coverage < 0.5 and float(drawn.mean()) / coverage > 160
    return (drawn + (0 if is_light_lettering else 255) * (1 - opacity)).round().astype(np.uint8)
