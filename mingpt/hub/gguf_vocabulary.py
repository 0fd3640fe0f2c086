"""A tokenizer as llama.cpp knows it: its tokens, and the name of one of a few fixed procedures."""

import json
import re
from typing import Any, NoReturn

from gguf import GGUFWriter, TokenType

from mingpt.config import DataConfig
from mingpt.errors import UserError
from mingpt.hub.family import Settings
from mingpt.support.terminal import note

_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's names for the ways of splitting text, before byte pairs are merged.
SPLITTERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_LLAMA_3,): "llama-bpe",
    (_LLAMA_3.replace("{1,3}", ""),): "qwen2",
    (_TEKKEN,): "tekken",
}
SPACE = "▁"  # as SentencePiece spells it


def add_vocabulary(writer: GGUFWriter, documents: dict[str, Settings], data: DataConfig) -> int:
    """Return the number of tokens. That is one more than the model has if none of those ends."""
    content, options = documents["tokenizer.json"], documents["tokenizer_config.json"]
    settings, model = documents["config.json"], content["model"]
    if "merges" not in model:
        _refuse(f"it is of the kind {model.get('type')}, and not byte pairs")
    model = model | {
        "merges": [m if isinstance(m, list) else m.split(" ") for m in model["merges"]]
    }
    tokens = [f"[unused {index}]" for index in range(settings["vocab_size"])]
    kinds = [TokenType.UNUSED] * len(tokens)
    entries = [(index, token, TokenType.NORMAL) for token, index in model["vocab"].items()]
    for added in content["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        entries.append((added["id"], added["content"], kind))
    for index, token, kind in entries:
        if index < len(tokens):
            tokens[index], kinds[index] = token, kind

    ends = settings["eos_token_id"]
    if ends is None:  # llama.cpp would take an ordinary token for the end of the text
        ends, tokens, kinds = len(tokens), [*tokens, "<no end>"], [*kinds, TokenType.CONTROL]
    ends = ends if isinstance(ends, list) else [ends]
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(adders, ends, strict=False):
        add(token)
    starts = _stages(content.get("post_processor"), "processors")
    first: Settings = next((stage["single"][0] for stage in starts if "single" in stage), {})
    start = first.get("SpecialToken", {}).get("id") or options.get("bos_token")
    writer.add_bos_token_id(tokens.index(start) if start in tokens else ends[0])
    writer.add_add_bos_token("SpecialToken" in first)
    if template := options.get("chat_template"):
        writer.add_chat_template(template)

    if "ByteLevel" in json.dumps(content.get("pre_tokenizer")):
        _add_byte_pairs(writer, content, model)
    else:
        _add_sentence_pieces(writer, content, model, tokens, kinds, ends[0])
        writer.add_add_space_prefix(_has_space_prefix(content, data, bool(template)))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_vocab_size(len(tokens))
    return len(tokens)


def _add_byte_pairs(writer: GGUFWriter, content: Settings, model: Settings) -> None:
    steps = []
    for stage in _stages(content["pre_tokenizer"], "pretokenizers"):
        if stage["type"] == "ByteLevel" and not stage["add_prefix_space"]:
            steps += ["words"] * stage.get("use_regex", True)
        elif stage["type"] == "Digits" and stage["individual_digits"]:
            steps.append("digits")
        else:
            steps.append(stage.get("pattern", {}).get("Regex") or json.dumps(stage))
    if tuple(steps) not in SPLITTERS:
        _refuse(f"it splits text by {' and then '.join(steps) or 'nothing'}")
    # llama.cpp normalises nothing, but nearly all text is in NFC as it is typed.
    if others := {s["type"] for s in _stages(content.get("normalizer"), "normalizers")} - {"NFC"}:
        _refuse(f"it has the normaliser {min(others)}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(SPLITTERS[tuple(steps)])
    # The list must not be empty, and this pair stands in no text.
    writer.add_token_merges([" ".join(merge) for merge in model["merges"]] or ["ÿ ÿ"])


def _add_sentence_pieces(
    writer: GGUFWriter,
    content: Settings,
    model: Settings,
    tokens: list[str],
    kinds: list[Any],
    end: int,
) -> None:
    """Llama 2's and Mistral's kind, of which our characters are a case without any merges."""
    types = {stage["type"] for stage in _first_stages(content)} - {"NFC"}
    if others := types - {"Prepend", "Replace", "Metaspace"}:
        _refuse(f"it has the stage {min(others)}")
    if types and not model.get("byte_fallback"):
        _refuse("it has no bytes to fall back on")
    if not types and (model["merges"] or SPACE in tokens):
        _refuse(f"it has merges without any splitting, or the character {SPACE}")
    for index, token in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            kinds[index] = TokenType.BYTE
        elif kinds[index] == TokenType.NORMAL:
            tokens[index] = token.replace(" ", SPACE)
    # llama.cpp makes the piece with the highest score first, as we take the earliest merge.
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(model["merges"])))}
    writer.add_token_scores([-1.0 - ranks.get(token, len(ranks)) for token in tokens])
    writer.add_tokenizer_model("llama")
    writer.add_unk_token_id(model["vocab"].get(model.get("unk_token"), end))


def _has_space_prefix(content: Settings, data: DataConfig, has_template: bool) -> bool:
    """llama.cpp puts a space before a text and after every special token, or before neither."""
    stages = _first_stages(content)
    schemes = {s.get("prepend_scheme", "always") for s in stages if s["type"] == "Metaspace"}
    if "first" in schemes and has_template:  # only a text's start has one, so the use decides
        exact, other = ("chats", "plain text") if data.has_responses else ("plain text", "chats")
        note(f"llama.cpp gives our ids for {exact}. For {other}, it differs by a leading space.")
        return not data.has_responses
    return bool(schemes - {"never"}) or any(stage["type"] == "Prepend" for stage in stages)


def _first_stages(content: Settings) -> list[Settings]:
    normalizers = _stages(content.get("normalizer"), "normalizers")
    return normalizers + _stages(content.get("pre_tokenizer"), "pretokenizers")


def _stages(stage: Settings | None, key: str) -> list[Settings]:
    """One stage of a tokenizer.json, or a sequence of them, as a list."""
    return list(stage.get(key, [stage])) if stage else []


def _refuse(cause: str) -> NoReturn:
    raise UserError(
        f"llama.cpp could not give this tokenizer's ids, because {cause}. The model would export "
        "to a folder, and one trained with data.tokenizer=bpe would to GGUF."
    )
