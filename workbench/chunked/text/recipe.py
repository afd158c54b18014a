"""What a sentence-transformers folder says to do around its transformer: prompt, pool, project, normalise."""

import platform
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from packaging.specifiers import SpecifierSet

from workbench.chunked.text.layers import LAYER_READERS, SENTENCE, TOKENS, Layer, Pooling, read_pooling
from workbench.chunked.text.model_files import check_settings, read_json, refusal, shipped_onnx
from workbench.chunked.text.transformer import POOLED_OUTPUT, Transformer, read_transformer, settings_files
from workbench.core.checks import whole_number
from workbench.core.errors import WorkbenchError

_STOCK_MODULE = (
    r"sentence_transformers\.(?:models|base\.modules|sentence_transformer\.modules)(?:\.\w+)?\.(\w+)"
)
_TASK_HEAD = r"For\w*(Classification|QuestionAnswering|MultipleChoice|NextSentence|Retrieval)"
_OVERALL_SETTINGS = "__version__ prompts default_prompt_name similarity_fn_name truncate_dim requirements"
_NO_PROMPTS = {"query": "", "document": ""}
_POOLED_WITHOUT_PROMPT = [f"hkunlp/instructor-{size}" for size in ("base", "large", "xl")]  # known by name


@dataclass(frozen=True)
class Recipe:
    transformer: Transformer
    pooling: Pooling
    prompt_name: str | None = None
    token_layers: tuple[Layer, ...] = ()
    layers: tuple[Layer, ...] = ()
    prompts: Mapping[str, str] = field(default_factory=lambda: _NO_PROMPTS)
    truncate_dim: int | None = None
    similarity: str = "cosine"

    @property
    def prompt(self) -> str:
        return self.prompts[self.prompt_name] if self.prompt_name else ""

    def pool(self, states: np.ndarray, prompt_tokens: int) -> np.ndarray:
        for layer in self.token_layers:
            states = layer(states)
        return self.pooling(states, prompt_tokens)

    def finish(self, pooled: np.ndarray) -> np.ndarray:
        for layer in self.layers:
            pooled = layer(pooled)
        return pooled.astype(np.float32, copy=False)


@contextmanager
def settings_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise WorkbenchError(f"The settings of the model in {folder} are damaged: {error!r}.") from error


def read_recipe(folder: Path, hub_name: str = "") -> Recipe:
    with settings_errors(folder):
        recipe = _from_modules(folder, hub_name) if (folder / "modules.json").exists() else _plain(folder)
    if "auto_map" in recipe.transformer.config and not shipped_onnx(recipe.transformer.folder):
        warnings.warn(f"The auto_map of {folder} names code of its own, which is not run.", stacklevel=3)
    return recipe


def _plain(folder: Path) -> Recipe:
    """Pooled as in sentence-transformers: by the mean, or if causal by its last token."""
    transformer = read_transformer(folder, is_module=False)
    for path in (folder / "config_sentence_transformers.json", *settings_files(folder)):
        if path.exists():
            warnings.warn(f"{path} is ignored, since there is no modules.json beside it.", stacklevel=4)
    architecture = (transformer.config.get("architectures") or [""])[0]
    if re.search(_TASK_HEAD, architecture):
        warnings.warn(
            f"{folder} holds a {architecture}. Encoder drops its head and averages the token states, "
            "which were not trained to be embeddings.",
            stacklevel=4,
        )
    is_causal = architecture.endswith("ForCausalLM") and transformer.config.get("is_causal", True)
    return Recipe(transformer, Pooling(("lasttoken" if is_causal else "mean",)))


def overall_settings(
    folder: Path, model_type: str, also: str = ""
) -> tuple[dict[str, Any], dict[str, str], str | None]:
    """The model's own settings, its prompts by name, and the name of its default one."""
    overall = read_json(path := folder / "config_sentence_transformers.json", {})
    known = [*_OVERALL_SETTINGS.split(), *also.split()]
    check_settings(path, overall, known, {"model_type": (model_type,)}, is_fatal=False)
    _check_requirements(path, overall.get("requirements") or {})
    prompts = {name: text or "" for name, text in (_NO_PROMPTS | (overall.get("prompts") or {})).items()}
    if (name := overall.get("default_prompt_name")) not in (None, *prompts):
        raise WorkbenchError(f"{path} has the default_prompt_name {name!r}, and no such prompt.")
    return overall, prompts, name


def _from_modules(folder: Path, hub_name: str) -> Recipe:
    overall, prompts, prompt_name = overall_settings(folder, "SentenceTransformer")
    modules = read_modules(folder)
    kinds = [kind for kind, _ in modules]
    pooled_at = kinds.index("Pooling") if "Pooling" in kinds else 0
    before, after = modules[1:pooled_at], modules[pooled_at + 1 :]
    misfit = WorkbenchError(
        f"{folder} has the modules {', '.join(kinds) or '[]'}. Encoder runs sentence-transformers' own "
        f"Transformer and Pooling, with any of {', '.join(LAYER_READERS)} and Dropout, and no other code."
    )
    if kinds[:1] != ["Transformer"] or any(kind not in LAYER_READERS for kind, _ in before + after):
        raise misfit
    transformer = read_transformer(modules[0][1], is_module=True)
    if bool(pooled_at) == (transformer.output == (POOLED_OUTPUT,)):
        raise misfit
    # The graph repeats a pooled output for each token, so the first token's state is that output.
    pooling = read_pooling(modules[pooled_at][1]) if pooled_at else Pooling(("cls",))
    if hub_name in _POOLED_WITHOUT_PROMPT:
        pooling = Pooling(pooling.modes, includes_prompt=False)
    if transformer.pads_always and not pooling.includes_prompt:  # there, the padding counts as prompt
        raise refusal(f"{folder}, with include_prompt off,", "processing_kwargs", transformer.call_options)
    layers = [LAYER_READERS[kind](place, SENTENCE) for kind, place in after]
    if (kept := overall.get("truncate_dim")) is not None:
        whole_number(f"truncate_dim of {folder}", kept, 1)
    token_layers = tuple(LAYER_READERS[kind](place, TOKENS) for kind, place in before)
    similarity = overall.get("similarity_fn_name") or "cosine"
    return Recipe(transformer, pooling, prompt_name, token_layers, tuple(layers), prompts, kept, similarity)


def read_modules(folder: Path) -> list[tuple[str, Path]]:
    """Each one's class and folder. A class from any other package keeps its full name."""
    path, modules = folder / "modules.json", []
    try:
        for module in read_json(path, []):
            check_settings(path, module, ["idx", "name", "path", "type", "kwargs"], is_fatal=False)
            if (place := Path(module["path"])).is_absolute() or ".." in place.parts:
                raise refusal(path, "path", module["path"])
            stock = re.fullmatch(_STOCK_MODULE, module["type"])
            modules.append((stock[1] if stock else repr(module["type"]), folder / place))
    except (KeyError, TypeError, AttributeError) as error:
        raise WorkbenchError(f"{path} is damaged: {error!r}.") from error
    return [module for module in modules if module[0] != "Dropout"]


def _check_requirements(path: Path, requirements: dict[str, Any]) -> None:
    """The versions that the model's author found it to need. We stand in for sentence-transformers."""
    for package, wanted in requirements.items():
        specifier = wanted.get("specifier", "") if isinstance(wanted, dict) else wanted
        if package.replace("_", "-") == "sentence-transformers":
            continue
        try:
            name = "torch" if package == "pytorch" else package
            version = platform.python_version() if name == "python" else metadata.version(name)
        except metadata.PackageNotFoundError:
            version = ""
        if not version or not SpecifierSet(specifier).contains(version, prereleases=True):
            raise WorkbenchError(f"{path} requires {package}{specifier}; installed is {version or 'none'}.")
