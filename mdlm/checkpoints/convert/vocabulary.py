"""Reads and writes Hugging Face tokenizer files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from mdlm.checkpoints import hub
from mdlm.core.errors import InputError, explained
from mdlm.core.writing import write_file
from mdlm.data import chat
from mdlm.data.files import read_text
from mdlm.data.tokenizers import CharTokenizer, HuggingFaceTokenizer, Roles, Tokenizer

# Qwen's pre-tokenizer pattern. `vocab.json` and `merges.txt` omit it; the tokenizer class has it.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_MASKS = ("<|mdm_mask|>", "<|mask|>", "[MASK]", "<mask>")
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")


def named_tokenizer(name: str) -> Tokenizer:
    """Loads `hf:NAME`, a folder or a `tokenizer.json`, for a model that is trained from scratch."""
    path = hub.Repository.open(name, ["tokenizer.json", "vocab.json"]).fetch_tokenizer()
    if not path.exists():
        raise InputError(
            f"cannot load data.tokenizer={name!r} (no such file); "
            "use bytes, chars, hf:NAME or the path of a tokenizer.json"
        )
    return HuggingFaceTokenizer(_read(path))


def pretrained_tokenizer(
    folders: Sequence[Path], config: Mapping[str, Any], rows: int
) -> Tokenizer:
    """Loads the tokenizer of a model with `rows` embeddings. A missing mask gets the id `rows`.

    `folders` are the model's and then any adapter's, whose files take priority.
    """
    folder, last = _vocabulary_folder(folders), folders[-1]
    inner, settings = _read(folder), _settings(folder) | _settings(last)
    generations = [hub.read_json(each / "generation_config.json") for each in folders]
    if (most := max(inner.get_vocab().values())) >= rows:
        raise InputError(
            f"the tokenizer of {folder} has the id {most}, and the model {rows} embeddings; "
            "use the model's own tokenizer"
        )
    added = {t.content: i for i, t in inner.get_added_tokens_decoder().items()}

    def ids_of(role: str) -> list[int]:
        token = _content(settings.get(f"{role}_token"))
        found = [inner.token_to_id(token) if isinstance(token, str) else None]
        for value in (each.get(f"{role}_token_id") for each in (config, *generations)):
            found += value if isinstance(value, list) else [value]
        return [i for i in found if i is not None]

    masks = [*ids_of("mask"), *(added[name] for name in _MASKS if name in added), rows]
    ends = [*ids_of("eos"), *ids_of("sep"), *(added[n] for n in _ENDS_OF_TEXT if n in added)]
    if not ends:
        raise InputError(f"{folder} names no EOS token; set eos_token_id in its config.json")
    framed = inner.encode("a")
    text = [i for i, special in enumerate(framed.special_tokens_mask) if not special] or [0]
    bos, prefix = ids_of("bos")[:1], framed.ids[: text[0]]
    if config["model_type"] == "Dream":  # Its tokenizer adds no BOS, but its evaluation does.
        prefix = prefix or bos
    roles = Roles(
        size=max(rows, masks[0] + 1),
        eos_id=ends[0],
        mask_id=masks[0],
        other_stops=tuple(dict.fromkeys(ends))[1:],
        prefix=tuple(prefix),
        suffix=tuple(framed.ids[text[-1] + 1 :]),
        bos_id=next(iter(bos), None),
    )
    tokenizer = HuggingFaceTokenizer(inner, roles)
    template = _chat_template(last) or _chat_template(folder)
    # As in `transformers`, a model's own template writes every special token of a chat.
    tokenizer.prefix_chats = not template
    # dllm trains and samples its Qwen models with thinking turned off.
    if config["model_type"].startswith("a2d-qwen") and "enable_thinking" in template:
        tokenizer.chat_template_kwargs = {"enable_thinking": False}
    return chat.with_template(tokenizer, template)


def adapted_tokenizer(
    exported: Tokenizer, folders: Sequence[Path], config: Mapping[str, Any], rows: int
) -> Tokenizer:
    """Returns the tokenizer for an adapter of our own export, given the folders of both."""
    vocabularies = [_read(x).get_vocab() for x in (folders[0], _vocabulary_folder(folders))]
    if rows != exported.size or vocabularies[0] != vocabularies[1]:
        return pretrained_tokenizer(folders, config, rows)
    template = _chat_template(folders[-1])
    return chat.with_template(exported, template) if template else exported


def _vocabulary_folder(folders: Sequence[Path]) -> Path:
    """Returns the last of `folders` that has a vocabulary, or else the first."""
    names = "tokenizer.json", "vocab.json", "tokenizer.model"
    return next((x for x in folders[::-1] if any((x / n).exists() for n in names)), folders[0])


def _settings(folder: Path) -> dict[str, Any]:
    names = "special_tokens_map.json", "tokenizer_config.json"
    return {k: v for name in names for k, v in hub.read_json(folder / name).items()}


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _chat_template(folder: Path) -> str:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = _settings(folder).get("chat_template") or ""
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), "")
    return template


def _read(path: Path) -> tokenizers.Tokenizer:
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.exists() and not all((path / n).exists() for n in ("vocab.json", "merges.txt")):
        raise InputError(
            f"{path} has no tokenizer; add tokenizer.json, or vocab.json and merges.txt"
        )
    with explained(f"cannot read the tokenizer in {path}", "fetch it again"):
        inner = (
            tokenizers.Tokenizer.from_str(read_text(file)) if file.exists() else _from_merges(path)
        )
    # The file keeps these from the last call before it was saved. They are no part of the model.
    inner.no_padding()
    inner.no_truncation()
    return inner


def _from_merges(folder: Path) -> tokenizers.Tokenizer:
    settings = _settings(folder)
    kind = settings.get("tokenizer_class", "GPT2Tokenizer").removesuffix("Fast")
    if kind not in ("GPT2Tokenizer", "Qwen2Tokenizer", "DreamTokenizer"):
        raise InputError(f"{folder} has the tokenizer_class {kind}; add its tokenizer.json")
    vocab, merges = models.BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    added: Any = {i: {"content": t} for t, i in hub.read_json(folder / "added_tokens.json").items()}
    added |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    named = [_content(value) for key, value in settings.items() if key.endswith("_token")]
    for text in [*named, *_ENDS_OF_TEXT]:
        if text in vocab:
            added.setdefault(vocab[text], {"content": text})
    inner = tokenizers.Tokenizer(
        models.BPE(vocab | {t["content"]: i for i, t in added.items()}, merges)
    )
    plain = kind == "GPT2Tokenizer"
    space = bool(settings.get("add_prefix_space"))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=space, use_regex=plain)
    if not plain:
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), behavior="isolated")
        inner.pre_tokenizer = pre_tokenizers.Sequence([words, inner.pre_tokenizer])
        inner.normalizer = normalizers.NFC()
    inner.decoder = decoders.ByteLevel()
    defaults: dict[str, Any] = {"special": True, "normalized": False}
    inner.add_tokens([tokenizers.AddedToken(**defaults | added[i]) for i in sorted(added)])
    return inner


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Writes the tokenizer in the format of `transformers`, including EOS and mask tokens."""
    inner = _as_hugging_face(tokenizer)
    for name, token in {"<|mdlm_eos|>": tokenizer.eos_id, "<|mask|>": tokenizer.mask_id}.items():
        if token == inner.get_vocab_size():
            inner.add_special_tokens([name])
    roles = {"eos": tokenizer.eos_id, "mask": tokenizer.mask_id, "bos": tokenizer.roles.bos_id}
    names = {f"{k}_token": inner.id_to_token(i) for k, i in roles.items() if i is not None}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | {
        k: v for k, v in names.items() if v
    }
    write_file(folder / "tokenizer.json", inner.to_str())
    write_file(folder / "tokenizer_config.json", json.dumps(settings, indent=1) + "\n")
    if tokenizer.chat_template:
        write_file(folder / "chat_template.jinja", tokenizer.chat_template)


def _as_hugging_face(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizers.Tokenizer.from_str(tokenizer.inner.to_str())
    if isinstance(tokenizer, CharTokenizer):
        inner = tokenizers.Tokenizer(
            models.BPE({c: i for i, c in enumerate(tokenizer.alphabet)}, [])
        )
        inner.decoder = decoders.Fuse()
        return inner
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    inner = tokenizers.Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return inner
