"""A language model in mid-training, with its optimizer and its text."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workbench import snip
from workbench.core import provenance
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.core.files import sha256_of
from workbench.core.progress import progress
from workbench.models.hub import model_folder
from workbench.models.llama import SmallLlama
from workbench.snip.emulation import installed, quantized_forwards
from workbench.snip.losses import loss_of
from workbench.snip.policies import UNIFORM, Policy
from workbench.snip.sandbox import sandboxed
from workbench.snip.study.fast_products import fast_products
from workbench.snip.study.texts import Text, windows
from workbench.snip.training import Training

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
PRETRAINED_SHAPE = (2, 128)
_PRETRAINED_RATE, _SCRATCH_RATE = 1e-4, 2e-3
_TOKENIZED_CHARACTERS = 500_000
_EVALUATED_TOKENS_AT_ONCE = 1024
# Separate streams of windows.
TRAINING, CONTINUING, STATISTICS, HELD_OUT, TRUTH = range(5)


def adamw(model: nn.Module, rate: float) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), fused=True)


@dataclass(frozen=True)
class Workload:
    name: str
    text: Text
    model: nn.Module
    optimizer: torch.optim.Optimizer
    training_ids: Tensor
    held_out_ids: Tensor
    shape: tuple[int, int]  # of a batch: sequences, tokens
    held_out_windows: int
    folder: str = ""  # of a pretrained model
    digest: str = ""  # of its weights

    @property
    def labels(self) -> dict[str, str]:
        return {"model": self.name, "text": self.text.name, "input": self.text.input, "kind": "measured"}

    def batch(self, stream: int, seed: int, step: int = 0) -> Tensor:
        return windows(self.training_ids, *self.shape, stream, seed, step)

    def held_out_loss(self, plan: snip.Plan | None, seed: int) -> float:
        """Nats a token, with the forward products quantised as `plan` says. The seed picks the windows."""
        ids = windows(self.held_out_ids, self.held_out_windows, self.shape[1], HELD_OUT, seed)
        parts = ids.split(max(1, _EVALUATED_TOKENS_AT_ONCE // self.shape[1]))
        with fast_products(bool(self.folder)):
            return sum(len(part) * loss_under(self.model, plan, part) for part in parts) / len(ids)

    def copy(self) -> "Workload":
        model, optimizer = copy.deepcopy((self.model, self.optimizer))
        return replace(self, model=model, optimizer=optimizer)

    def train(self, stream: int, seed: int, steps: int, **options: Any) -> Training:
        """`snip.train`, after which the model is back in high precision."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # policies share their dropout too
            training = snip.train(
                self.model,
                self.optimizer,
                lambda step: self.batch(stream, seed, step),
                steps,
                seed=seed,
                progress=False,
                **options,
            )
        self.optimizer.zero_grad()
        snip.remove(self.model)
        return training


def loss_under(model: nn.Module, plan: snip.Plan | None, batch: Any, loss_fn: Any = None) -> float:
    forwards = quantized_forwards(model, plan.precision_of, plan.recipe) if plan else {}
    with sandboxed(model), installed(model, forwards), torch.no_grad():
        return loss_of(model, batch, loss_fn).item()


def small_llama(text: Text, width: int, blocks: int, seed: int) -> Workload:
    """Byte-level, and not yet trained."""
    model = SmallLlama(width, blocks, seed)
    name = f"Llama, {sum(p.numel() for p in model.parameters()) / 1e6:.2f}M"
    training, held_out = (torch.tensor(list(part.encode())) for part in (text.training, text.held_out))
    return Workload(name, text, model, adamw(model, _SCRATCH_RATE), training, held_out, (8, 64), width // 2)


def cosine_schedule(workload: Workload, steps: int) -> torch.optim.lr_scheduler.LambdaLR:
    """Up over the first tenth of the steps, and down to a tenth of the rate."""
    return torch.optim.lr_scheduler.LambdaLR(
        workload.optimizer,
        lambda step: min(1, 10 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps)),
    )


def from_scratch(
    text: Text,
    width: int,
    blocks: int,
    steps: int,
    seed: int,
    policy: Policy,
    fp4_share: float,
    **options: Any,
) -> tuple[Workload, Training]:
    """A small Llama trained under `policy`, with five plans on the way."""
    workload = small_llama(text, width, blocks, seed)
    scheduler = cosine_schedule(workload, steps)
    request: dict[str, Any] = {"fp4_share": fp4_share, "policy": policy, **options}
    every = None if isinstance(policy, str) and policy in UNIFORM else max(10, steps // 5)
    return workload, workload.train(TRAINING, seed, steps, scheduler=scheduler, every=every, **request)


def load_causal_lm(folder: str | Path) -> Any:
    transformers = require("transformers", "snip")
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"{folder} holds no causal language model in safetensors: {error}") from error


def pretrained(
    name_or_folder: str, text: Text, warm_up_steps: int, held_out_windows: int, seed: int = 0
) -> Workload:
    """A Hugging Face model. It comes with no AdamW moments, so steps of size zero gather some."""
    folder = model_folder(name_or_folder)
    model, name = load_causal_lm(folder), Path(name_or_folder).name
    digest = provenance.hash_of(sorted(map(sha256_of, folder.glob("*.safetensors"))))
    provenance.note_data(name, digest)
    try:
        tokenizer = require("transformers", "snip").AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"{folder} holds no tokenizer: {error}") from error
    training, held_out = (
        torch.tensor(tokenizer(part[:_TOKENIZED_CHARACTERS], verbose=False).input_ids)
        for part in (text.training, text.held_out)
    )
    optimizer, (count, length) = adamw(model, 0.0), PRETRAINED_SHAPE
    shape = (count, min(length, getattr(model.config, "max_position_embeddings", length)))
    workload = Workload(
        name, text, model, optimizer, training, held_out, shape, held_out_windows, str(folder), digest
    )
    for step in progress(range(warm_up_steps), "AdamW's moments"):
        loss_of(model, workload.batch(TRAINING, seed, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] = _PRETRAINED_RATE
    return workload
