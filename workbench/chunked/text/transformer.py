"""The settings of sentence-transformers' Transformer module. Each is followed, or refused by name."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.chunked.text.model_files import check_settings, read_json, refusal, required_json
from workbench.core.checks import whole_number
from workbench.core.errors import WorkbenchError

TOKEN_OUTPUT, POOLED_OUTPUT, SCORES = "last_hidden_state", "pooler_output", "logits"

_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_OLD_NAMES = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
_FOLLOWED = "max_seq_length do_lower_case modality_config module_output_name processing_kwargs"
_BY_TASK = ("query_length", "document_length", "query_expansion")  # for encode_query and encode_document
_WITHOUT_EFFECT = "backend cache_dir unpad_inputs"  # they act only on a GPU
# sentence-transformers overwrites these, whatever the file says.
_HUB_OPTIONS = {"subfolder", "token", "cache_dir", "revision", "local_files_only", "trust_remote_code"}
_LOADING_OPTIONS = "dtype torch_dtype attn_implementation add_pooling_layer device_map low_cpu_mem_usage"
_TOKENIZER_OPTIONS = """model_max_length do_lower_case strip_accents keep_accents tokenize_chinese_chars
add_prefix_space add_bos_token add_eos_token padding_side truncation_side chat_template split_special_tokens
bos_token eos_token unk_token sep_token pad_token cls_token mask_token additional_special_tokens
extra_special_tokens model_input_names clean_up_tokenization_spaces fix_mistral_regex legacy use_fast"""
_SIZE_OPTIONS = {"padding", "truncation", "max_length", "return_tensors"}
_CALL_OPTIONS = "max_length padding_side pad_to_multiple_of add_special_tokens split_special_tokens"
_CALL_CHOICES = {
    "truncation": (True, False, "longest_first", "only_first", "do_not_truncate"),
    "padding": (True, False, "longest", "max_length", "do_not_pad"),
    "return_tensors": ("pt",),
    "return_attention_mask": (True, None),
    "return_token_type_ids": (True, False, None),
}


@dataclass(frozen=True)
class Transformer:
    folder: Path
    config: dict[str, Any]  # config.json, with the changes
    config_changes: dict[str, Any]
    output: tuple[str | int, ...]  # the keys that lead to it from the model's result
    tokenizer_options: dict[str, Any]  # for loading the tokenizer
    call_options: dict[str, Any]  # for calling it
    lower_case: bool
    uses_template: bool | None  # None: whenever the tokenizer has a chat template
    message_format: str
    template_options: dict[str, Any]
    task_options: dict[str, Any]

    @property
    def has_head(self) -> bool:
        """Whether it gives scores for a text, and not a state for each token."""
        return self.output == (SCORES,)

    @property
    def positions(self) -> int | None:
        """How many tokens the model has position embeddings for."""
        count = self.config.get("max_position_embeddings", self.config.get("n_positions"))
        return count if count and count > 0 else None

    @property
    def heads(self) -> int | None:
        return self.config.get("num_attention_heads", self.config.get("n_heads"))

    @property
    def changes_model(self) -> bool:
        """Whether the settings ask for what a shipped ONNX graph does not compute."""
        return bool(self.config_changes) or self.output not in ((TOKEN_OUTPUT,), (SCORES,))

    @property
    def pads_always(self) -> bool:
        options = self.call_options
        pads = options.get("padding") not in (False, "do_not_pad")
        return options.get("padding") == "max_length" or (pads and bool(options.get("pad_to_multiple_of")))


def settings_files(folder: Path) -> list[Path]:
    """In the order in which they are looked for. The first that holds anything counts."""
    return [folder / f"sentence_{family}_config.json" for family in _FAMILIES]


def read_transformer(folder: Path, is_module: bool, has_head: bool = False) -> Transformer:
    """A plain model, which is no module of a sentence-transformers folder, has no settings."""
    if (adapter := folder / "adapter_config.json").exists():
        raise WorkbenchError(f"{adapter} describes a PEFT adapter. Merge it into the weights and save those.")
    config = required_json(folder / "config.json")
    for part in config.keys() & {"vision_config", "audio_config"}:
        raise WorkbenchError(f"{folder / 'config.json'} has a {part}. Only models of text alone are run.")
    path = next((path for path in settings_files(folder) if is_module and read_json(path, {})), None)
    settings = read_json(path, {}) if path else {}
    settings |= {new: settings[old] for old, new in _OLD_NAMES.items() if old in settings}
    known = [*_FOLLOWED.split(), *_BY_TASK, *_WITHOUT_EFFECT.split(), *_OLD_NAMES, *_OLD_NAMES.values()]
    task = "sequence-classification" if has_head else "feature-extraction"
    only = {"transformer_task": (task,), "tokenizer_name_or_path": (None,)}
    check_settings(path, settings, known, only)

    loading, tokenizer_options, changes = (
        {key: value for key, value in (settings.get(name) or {}).items() if key not in _HUB_OPTIONS}
        for name in _OLD_NAMES.values()
    )
    check_settings(f"model_kwargs in {path}", loading, _LOADING_OPTIONS.split())
    check_settings(f"processor_kwargs in {path}", tokenizer_options, _TOKENIZER_OPTIONS.split())
    if (length := settings.get("max_seq_length")) is not None:
        tokenizer_options.setdefault("model_max_length", whole_number(f"max_seq_length in {path}", length, 1))
    stated = [each.get(key) for each in (loading, changes, config) for key in ("dtype", "torch_dtype")]
    if (dtype := next((name for name in stated if name not in (None, "auto")), "float32")) != "float32":
        warnings.warn(f"{folder} has the dtype {dtype}. Its weights are read as float32.", stacklevel=2)
    changes = {
        key: value for key, value in changes.items() if key not in ("dtype", "torch_dtype", "use_cache")
    }

    modalities = settings.get(
        "modality_config", {"text": {"method_output_name": SCORES if has_head else TOKEN_OUTPUT}}
    )
    check_settings(f"modality_config in {path}", modalities, ["text", "message"])
    uses_template = "message" in modalities
    method = modalities["message" if uses_template else "text"]
    call_options, template_options = _processing(settings.get("processing_kwargs") or {}, uses_template, path)
    return Transformer(
        folder=folder,
        config=config | changes,
        config_changes=changes,
        output=_output(
            method,
            settings.get("module_output_name") if "modality_config" in settings else "",
            path,
            has_head,
        ),
        tokenizer_options=tokenizer_options,
        call_options=call_options,
        lower_case=bool(settings.get("do_lower_case")),
        uses_template=uses_template if is_module else None,
        message_format=method.get("format", "auto"),
        template_options=template_options,
        task_options={name: settings[name] for name in _BY_TASK if settings.get(name) is not None},
    )


def _output(
    method: dict[str, Any], name: str | None, path: Path | None, has_head: bool
) -> tuple[str | int, ...]:
    only = {"method": ("forward",), "format": ("auto", "flat", "structured")}
    check_settings(f"modality_config in {path}", method, ["method_output_name"], only)
    keys = method["method_output_name"]
    match output := tuple(keys) if isinstance(keys, list) else (keys,):
        case ("logits",) if has_head:
            expected = "scores"
        case ("last_hidden_state",) | ("hidden_states", int()) if not has_head:
            expected = "token_embeddings"
        case ("pooler_output",) if not has_head:
            expected = "sentence_embedding"
        case _:
            raise refusal(path, "method_output_name", keys)
    if name not in ("", expected):
        raise refusal(path, "module_output_name", name)
    return output


def _processing(
    processing: dict[str, Any], uses_template: bool, path: Path | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of the tokenizer's call, and the chat template's. Which group wins differs between them."""
    where = f"processing_kwargs in {path}"
    groups = ["common", "text", "chat_template", "image", "audio", "video"]
    check_settings(where, processing, groups, is_fatal=False)
    common, text, template = (processing.get(group) or {} for group in groups[:3])
    call = text | common
    if uses_template:
        check_settings(where, common, _SIZE_OPTIONS, is_fatal=False)
        shared, own = ({key: each[key] for key in _SIZE_OPTIONS & each.keys()} for each in (common, template))
        call = shared | {"truncation": True, "padding": True} | text | own
    check_settings(where, call, _CALL_OPTIONS.split(), _CALL_CHOICES)
    if call.get("max_length") is not None:
        whole_number(f"max_length of {where}", call["max_length"], 1)
    return call, {key: value for key, value in template.items() if key not in _SIZE_OPTIONS}
