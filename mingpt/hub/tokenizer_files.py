"""tokenizer.json and the files around it, in both directions."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from mingpt.config import DataConfig
from mingpt.data import BOUNDARY, BPETokenizer, CharTokenizer, ImportedTokenizer, Tokenizer
from mingpt.data.framing import end_of_turn
from mingpt.errors import UserError
from mingpt.hub import gpt2, own_settings
from mingpt.hub.family import Settings, Source, read_json
from mingpt.hub.jinja_templates import default_system_turn
from mingpt.support.terminal import note

TOKEN_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
# The library drops a character that it does not know, unless it cannot find the stand-in either.
NO_STAND_IN = "a character that this model was not trained on"


def read_tokenizer(source: Source, settings: Settings, generation: Settings) -> Tokenizer:
    """`settings` and `generation` are the model's config.json and generation_config.json."""
    options: Settings = {}
    rows = settings["vocab_size"]
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        options |= read_json(source, file)
    named = {
        key: token["content"] if isinstance(token, dict) else token
        for key, token in options.items()
        if key.endswith("_token") and isinstance(token, str | dict)
    }
    content = read_json(source, "tokenizer.json") or _from_vocab_file(source, options, named)
    if not content:
        return _stand_in(source.name, settings)
    _update_llama_2_layout(content, options)
    ids = _add_tokens(content, options, named)

    stops = generation.get("eos_token_id", settings["eos_token_id"])
    named_ends = [
        ids.get(named.get("eos_token", "")),
        *(stops if isinstance(stops, list) else [stops]),
    ]
    ends = [token for token in named_ends if token is not None and 0 <= token < rows]
    if not ends and ids.get(BOUNDARY, rows) < rows:
        ends = [ids[BOUNDARY]]
    own = settings.get(own_settings.KEY, {}).get("data")
    is_ours = own is not None and own.get("tokenizer") != "imported"
    # An export's template for pairs, or for headings of the user's, is not the model's own.
    is_derived = is_ours or (own and (own.get("format") == "pairs" or own.get("chat_template")))
    template = None if is_derived else _chat_template(source, options)
    if template and own:
        template = template.removeprefix(default_system_turn(own.get("system_prompt", "")))

    has_start = "SpecialToken" in json.dumps(content.get("post_processor"))
    is_plain = not template and not has_start and set(ends) <= {ids.get(BOUNDARY)}
    if (is_ours or is_plain) and len(ids) <= rows and (tokenizer := _as_one_of_ours(content, ids)):
        return tokenizer
    file = json.dumps(content, ensure_ascii=False)
    imported = ImportedTokenizer(file, rows, list(dict.fromkeys(ends)), named, template)
    # A base model's template may end its turns with another token than the model ends texts with.
    if (token := end_of_turn(imported)) is not None and token not in ends:
        imported.end_tokens.append(token)
    return imported


def _from_vocab_file(source: Source, options: Settings, named: Settings) -> Settings | None:
    """GPT-2's older files, as the content of a tokenizer.json."""
    vocab = read_json(source, "vocab.json")
    if not vocab:
        return None
    if not str(options.get("tokenizer_class", "GPT2")).startswith(("GPT2", "PreTrained")):
        raise ValueError(f"its {options['tokenizer_class']} has no tokenizer.json")
    if (merges := source.text("merges.txt")) is None:
        raise UserError(f"{source.name} has a vocab.json, but no merges.txt.")
    lines = [line for line in merges.splitlines() if line and not line.startswith("#version:")]
    model: Settings = {"type": "BPE", "vocab": vocab, "merges": lines}
    added = read_json(source, "added_tokens.json")
    added |= {BOUNDARY: model["vocab"][BOUNDARY]} if BOUNDARY in model["vocab"] else {}
    special = {BOUNDARY, *named.values()}
    splitter = BYTE_LEVEL | {"add_prefix_space": bool(options.get("add_prefix_space"))}
    content = {
        "added_tokens": [_added(token, i, token in special) for token, i in added.items()],
        "pre_tokenizer": splitter,
        "decoder": BYTE_LEVEL,
        "model": model,
    }
    if options.get("add_bos_token"):
        start = named.get("bos_token", BOUNDARY)
        content["post_processor"] = _starting_with(start, (model["vocab"] | added)[start])
    return content


def _stand_in(name: str, settings: Settings) -> Tokenizer:
    """`save_pretrained` on a model alone leaves a folder without its tokenizer."""
    if not Path(name).is_dir() or not gpt2.has_its_vocabulary(settings["vocab_size"]):
        raise UserError(
            f"Could not find a tokenizer.json or vocab.json in {name}. transformers writes one, "
            "also from a SentencePiece model: AutoTokenizer.from_pretrained(...).save_pretrained()."
        )
    note(f"{name} has no tokenizer files, so it gets GPT-2's.")
    return BPETokenizer.gpt2()


def _update_llama_2_layout(content: Settings, options: Settings) -> None:
    """Its first files put a space after every special token. transformers mends that on loading."""
    is_llama = str(options.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llama and "Prepend" in json.dumps(content.get("normalizer")):
        scheme = "always" if options.get("legacy") else "first"
        scheme = "never" if options.get("add_prefix_space") is False else scheme
        metaspace = {"type": "Metaspace", "replacement": "▁", "split": False}
        content |= {"normalizer": None, "pre_tokenizer": metaspace | {"prepend_scheme": scheme}}


def _add_tokens(content: Settings, options: Settings, named: Settings) -> dict[str, int]:
    """Add the tokens that only the other files name, as transformers does. Return every id."""
    vocab, added = content["model"]["vocab"], content.setdefault("added_tokens", [])
    ids = dict(vocab) if isinstance(vocab, dict) else {e[0]: i for i, e in enumerate(vocab)}
    listed = options.get("added_tokens_decoder", {})
    by_content = {token["content"]: token for token in added}
    by_content |= {e["content"]: _added("", int(i), False) | e for i, e in listed.items()}
    ids |= {token: entry["id"] for token, entry in by_content.items()}
    others = options.get("additional_special_tokens") or options.get("extra_special_tokens") or []
    others = others.values() if isinstance(others, dict) else others
    for token in (*named.values(), *(t["content"] if isinstance(t, dict) else t for t in others)):
        by_content.setdefault(token, _added(token, ids.setdefault(token, len(ids)), True))
    added[:] = sorted(by_content.values(), key=lambda token: token["id"])
    return ids


def _added(content: str, token: int, is_special: bool) -> Settings:
    return {"id": token, "content": content, "special": is_special, **TOKEN_FLAGS}


def _chat_template(source: Source, options: Settings) -> str | None:
    template = source.text("chat_template.jinja") or options.get("chat_template")
    if isinstance(template, list):  # one for each use, such as tools
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def _as_one_of_ours(content: Settings, ids: dict[str, int]) -> Tokenizer | None:
    """Our byte pairs are several times as fast, and our characters can grow for fine-tuning."""
    model, splitter = content["model"], content.get("pre_tokenizer") or {}
    nfc = content.get("normalizer") == {"type": "NFC"}
    has_plain_tokens = all(
        token["content"] == BOUNDARY and not (token.get("lstrip") or token.get("rstrip"))
        for token in content["added_tokens"]
    )
    is_bpe = "merges" in model and not model.get("ignore_merges")
    if not is_bpe or not has_plain_tokens or (content.get("normalizer") and not nfc):
        return None
    if splitter.get("type") == "ByteLevel":
        if not splitter.get("add_prefix_space") and splitter.get("use_regex", True):
            with suppress(ValueError):
                return BPETokenizer.from_vocab(ids, model["merges"], nfc)
        return None
    tokens = sorted(ids, key=ids.__getitem__)
    is_by_character = all(len(token) == 1 or token == BOUNDARY for token in tokens)
    has_no_gaps = sorted(ids.values()) == list(range(len(ids)))
    if not splitter and not model["merges"] and is_by_character and has_no_gaps:
        return CharTokenizer("", nfc=nfc, added=tokens)
    return None


def kind_of(tokenizer: Tokenizer) -> str:
    """As `data.tokenizer` names it."""
    kind = tokenizer.to_dict()["kind"]
    return "gpt2" if kind == "bpe" and tokenizer.vocab_size == gpt2.VOCAB_SIZE else kind


def describe_tokenizer(tokenizer: Tokenizer, data: DataConfig) -> tuple[Settings, dict[str, str]]:
    """The content of a tokenizer.json, and the special tokens by their names."""
    if isinstance(tokenizer, ImportedTokenizer):
        content, named = json.loads(tokenizer.file), dict(tokenizer.special_tokens)
        if tokenizer.boundary is not None:
            named["eos_token"] = tokenizer.spelling(tokenizer.boundary) or BOUNDARY
    else:
        content = _file_for_one_of_ours(tokenizer)
        keys = ("bos_token", "eos_token", "pad_token") if tokenizer.boundary is not None else ()
        named = dict.fromkeys(keys, BOUNDARY)
    if data.format == "lines" and tokenizer.boundary is not None and not tokenizer.start:
        content["post_processor"] = _starting_with(named["eos_token"], tokenizer.boundary)
    return content, named


def _file_for_one_of_ours(tokenizer: Tokenizer) -> Settings:
    model: dict[str, Any] = {"type": "BPE"}
    if isinstance(tokenizer, BPETokenizer):
        model["merges"], special = [m.split(" ") for m in tokenizer.merges], tokenizer.special
        stages: Settings = {"pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL}
    elif isinstance(tokenizer, CharTokenizer):
        model |= {"merges": [], "unk_token": NO_STAND_IN}
        special = {} if tokenizer.boundary is None else {BOUNDARY: tokenizer.boundary}
        stages = {"decoder": {"type": "Fuse"}}
    else:
        raise UserError("This model reads plain ids, so it has no tokenizer to export.")
    model["vocab"] = {token: index for index, token in enumerate(tokenizer.tokens)}
    stages |= {"normalizer": {"type": "NFC"}} if tokenizer.nfc else {}
    added = [_added(token, index, True) for token, index in special.items()]
    return {"version": "1.0", "added_tokens": added, **stages, "model": model}


def _starting_with(token: str, index: int) -> Settings:
    """A post-processor that puts a token before every text."""
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }
