"""From texts to tokens, as sentence-transformers would have the model's tokenizer do it.

transformers sets the tokenizer up once, and it is saved. Only a chat template needs transformers again.
"""

import json
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from workbench.chunked.cache import cached_folder
from workbench.chunked.text.model_files import files_key, refusal
from workbench.chunked.text.transformer import Transformer
from workbench.core.checks import whole_number
from workbench.core.errors import WorkbenchError, first_line
from workbench.core.extras import require
from workbench.models.hub import quiet_transformers

_NO_LIMIT = 10**6  # transformers writes 1e30 for a tokenizer that has none
_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".spm", ".codes", ".tiktoken")
_TRIAL_TEXTS = ["A short text, with 2 numbers: 3.5!", "  naïve 你好\n"]
# sentence-transformers' signs that a template takes a message's content as a list of typed items.
_STRUCTURED_SIGNS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
_FLAT_MODELS = ("apertus", "deepseek_v3", "gpt_oss", "minicpm3", "seed_oss")


Text = str | tuple[str, str]


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]
    is_cut: bool


class Tokenizer:
    """`max_length` is the user's limit, which overrules the model's."""

    def __init__(self, transformer: Transformer, max_length: int | None = None) -> None:
        folder, call = transformer.folder, transformer.call_options
        files = [path for path in folder.iterdir() if path.suffix in _SUFFIXES]
        files += [*folder.glob("additional_chat_templates/*"), Path(__file__)]
        key = [files_key(files, ["transformers"]), transformer.tokenizer_options, transformer.lower_case]
        saved = cached_folder("tokenizers", key, lambda target: _save(transformer, target))
        self.key, self._transformer = saved.name, transformer
        self._limited: dict[int, Tokenizer] = {}
        facts = json.loads((saved / "facts.json").read_bytes())
        if transformer.pads_always and (call.get("padding_side") or facts["padding_side"]) == "left":
            raise refusal(f"{folder}, which pads on the left,", "processing_kwargs", call)

        self.backend = _backend(saved, call.get("split_special_tokens", facts["split_special_tokens"]))
        self.pad_id: int = facts["pad_id"]
        self.has_mask: bool = facts["has_mask"] or bool(call.get("return_attention_mask"))
        wants_types = call.get("return_token_type_ids")
        self.has_type_ids: bool = facts["has_type_ids"] if wants_types is None else wants_types
        self._special_ids = set(facts["special_ids"])
        self._adds_special = call.get("add_special_tokens", True)
        limit = self._length_limit(transformer, max_length, facts["max_length"])
        cuts = max_length is not None or call.get("truncation") not in (False, "do_not_truncate")
        self.max_length = limit if cuts else _NO_LIMIT
        self._pads_to = limit if call.get("padding") == "max_length" and limit < _NO_LIMIT else 0
        self._multiple = (transformer.pads_always and call.get("pad_to_multiple_of")) or 1
        strategy = "only_first" if call.get("truncation") == "only_first" else "longest_first"
        self.backend.enable_truncation(self.max_length, strategy=strategy, direction=facts["truncation_side"])
        uses_template = (
            facts["has_template"] if transformer.uses_template is None else transformer.uses_template
        )
        if uses_template and transformer.has_head:
            raise WorkbenchError(f"{folder} puts its pairs through a chat template, which is not supported.")
        self._template = _ChatTemplate(transformer, self.max_length) if uses_template else None

    def __call__(self, texts: Sequence[Text], prompt: str) -> list[Tokens]:
        if self._template:
            return self._template(list(map(str, texts)), prompt)
        prompted = [prompt + text if isinstance(text, str) else (prompt + text[0], text[1]) for text in texts]
        try:
            if len(prompted) == 1 and isinstance(
                prompted[0], str
            ):  # a batch would wake the library's threads
                encodings = [self.backend.encode(prompted[0], add_special_tokens=self._adds_special)]
            else:
                encodings = self.backend.encode_batch_fast(prompted, add_special_tokens=self._adds_special)
        except Exception as error:  # the library raises no narrower kind
            raise WorkbenchError(f"The tokenizer failed: {first_line(error)}") from error
        return [Tokens(each.ids, each.type_ids, bool(each.overflowing)) for each in encodings]

    def limited_to(self, max_length: int) -> "Tokenizer":
        if whole_number("max_length", max_length, 1) not in self._limited:
            self._limited[max_length] = Tokenizer(self._transformer, max_length)
        return self._limited[max_length]

    def padded_length(self, length: int) -> int:
        """What sentence-transformers would pad a lone text to."""
        return -(-max(length, self._pads_to) // self._multiple) * self._multiple

    def prompt_tokens(self, prompt: str) -> int:
        """How many tokens at a text's start Pooling may leave out. In a chat template it leaves out none."""
        ids = self([""], prompt)[0].ids if prompt and not self._template else []
        return len(ids) - (bool(ids) and ids[-1] in self._special_ids)

    def _length_limit(self, transformer: Transformer, asked: int | None, tokenizer_limit: float) -> int:
        positions, call = transformer.positions or _NO_LIMIT, transformer.call_options
        if asked is not None:
            fewest = self.backend.num_special_tokens_to_add(transformer.has_head) + 1 + transformer.has_head
            if not fewest <= whole_number("max_length", asked, 1) <= positions:
                raise WorkbenchError(
                    f"For this model max_length must be from {fewest} to {positions}, not {asked}."
                )
            return int(asked)
        is_set = "model_max_length" in transformer.tokenizer_options
        return call.get("max_length") or int(min(tokenizer_limit, _NO_LIMIT if is_set else positions))


class _ChatTemplate:
    """Each text as a user's message, after the prompt as the system's."""

    def __init__(self, transformer: Transformer, max_length: int) -> None:
        self._tokenizer, self._max_length = _load(transformer), max_length
        self._options = dict(transformer.template_options)
        self._restores_ending = self._options.pop("restore_suffix", True)
        if (splits := transformer.call_options.get("split_special_tokens")) is not None:
            self._tokenizer.split_special_tokens = splits
        template = self._tokenizer.chat_template
        looks_structured = not isinstance(template, str) or any(s in template for s in _STRUCTURED_SIGNS)
        self._is_structured = transformer.message_format == "structured"
        if transformer.message_format == "auto":
            self._is_structured = (
                looks_structured and transformer.config.get("model_type") not in _FLAT_MODELS
            )
        self._rendered(["a"], "")  # the first call sets the tokenizer up, and threads may share later ones

    def __call__(self, texts: list[str], prompt: str) -> list[Tokens]:
        *rows, first, second = self._rendered([*texts, "0", "1 2 3 4"], prompt)
        # What the template puts after any text. Models pool there, so it outlasts the cut.
        from_the_end = zip(first[::-1], second[::-1], strict=False)
        ending = [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], from_the_end)][::-1]
        if not self._restores_ending or len(ending) == min(len(first), len(second)):
            ending = []
        limit, tokens = self._max_length, []
        for row in rows:
            ids = row[:limit] if self._tokenizer.truncation_side == "right" else row[-limit:]
            if ending and len(ids) == limit:
                ids[-len(ending) :] = ending[-limit:]
            tokens.append(Tokens(ids, [0] * len(ids), len(row) > limit))
        return tokens

    def _rendered(self, texts: list[str], prompt: str) -> list[Any]:
        def message(role: str, text: str) -> dict[str, Any]:
            return {
                "role": role,
                "content": [{"type": "text", "text": text}] if self._is_structured else text,
            }

        chats = [[message("system", prompt)] * bool(prompt) + [message("user", text)] for text in texts]
        try:
            return self._tokenizer.apply_chat_template(
                chats, tokenize=True, return_dict=True, tokenizer_kwargs={"verbose": False}, **self._options
            )["input_ids"]
        except Exception as error:  # a template may raise anything
            raise WorkbenchError(f"The model's chat template failed: {first_line(error)}") from error


def _load(transformer: Transformer) -> Any:
    with quiet_transformers() as transformers:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                transformer.folder, trust_remote_code=False, **transformer.tokenizer_options
            )
            backend = tokenizer.backend_tokenizer
        except Exception as error:
            raise WorkbenchError(f"Cannot load the tokenizer in {transformer.folder}: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one
        raise WorkbenchError(f"{transformer.folder} holds no tokenizer.json or vocabulary.")
    normalizers, own = require("tokenizers", "chunked").normalizers, backend.normalizer
    steps = list(own) if isinstance(own, normalizers.Sequence) else [own] * (own is not None)
    if transformer.lower_case and not any(isinstance(step, normalizers.Lowercase) for step in steps):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return tokenizer


def _save(transformer: Transformer, target: Path) -> None:
    """As transformers sets it up, which the model's own tokenizer.json does not always say."""
    tokenizer = _load(transformer)
    expected = tokenizer(_TRIAL_TEXTS, verbose=False)
    tokenizer.backend_tokenizer.save(str(target / "tokenizer.json"))
    saved = _backend(target, tokenizer.split_special_tokens)
    if [encoding.ids for encoding in saved.encode_batch(_TRIAL_TEXTS)] != expected["input_ids"]:
        raise WorkbenchError(f"{type(tokenizer).__name__} has steps in Python, which are not run.")
    facts = {
        "max_length": tokenizer.model_max_length,
        "pad_id": tokenizer.pad_token_id or 0,
        "special_ids": tokenizer.all_special_ids,
        "has_type_ids": "token_type_ids" in expected,
        "has_mask": "attention_mask" in expected,
        "has_template": tokenizer.chat_template is not None,
        **{
            name: getattr(tokenizer, name)
            for name in ("truncation_side", "padding_side", "split_special_tokens")
        },
    }
    (target / "facts.json").write_text(json.dumps(facts))


def _backend(saved: Path, splits_special_tokens: bool) -> Any:
    backend = require("tokenizers", "chunked").Tokenizer.from_file(str(saved / "tokenizer.json"))
    backend.no_padding()
    backend.encode_special_tokens = splits_special_tokens
    return backend
