"""Tiny random models of every family, and tokenizers of every kind, as transformers saves them."""

import copy
import json

import tokenizers
import torch
import transformers
from conftest import prose, randomise
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_PATTERN

FOREIGN = "Grüße,  12345 안녕하세요 世界🙂!\n\n  It's naïve Привет\tend"
CORPUS = [prose(), *[FOREIGN] * 5, "system user assistant [INST] [/INST] Hello? Be brief."]
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHAT_ML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
    "{{ '[INST] ' + m.content + ' [/INST]' }}{% elif m.role == 'assistant' %}"
    "{{ ' ' + m.content | trim + eos_token }}"
    "{% else %}{{ raise_exception('Only user and assistant roles are supported.') }}"
    "{% endif %}{% endfor %}"
)
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# The model's type, its tokenizer's kind, and its settings.
MODELS = {
    "llama": ("llama", "digits", {"tie_word_embeddings": True}),
    "llama 2": ("llama", "pieces", {"attention_bias": True}),
    "llama 3": ("llama", "llama 3", {"rope_parameters": LLAMA_3_ROPE, "head_dim": 16}),
    "mistral": ("mistral", "pieces", {"sliding_window": None}),
    "mistral, window": ("mistral", "pieces", {"sliding_window": 5}),
    "qwen2": ("qwen2", "qwen", {"padding": 7}),
    "qwen2, window": (
        "qwen2",
        "qwen",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0},
    ),
    "qwen3": ("qwen3", "qwen", {"head_dim": 16, "tie_word_embeddings": True}),
    "lfm2": ("lfm2", "llama 3", {"full_attn_idxs": [1], "block_multiple_of": 16}),
}


def their_tokenizer(kind):
    trainer = {"vocab_size": 400, "special_tokens": SPECIAL, "show_progress": False}
    if kind == "unigram":
        backend = tokenizers.Tokenizer(models.Unigram())
        backend.normalizer = normalizers.NFKC()
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        backend.train_from_iterator(CORPUS, trainers.UnigramTrainer(unk_token="<unk>", **trainer))
    elif kind == "wordpiece":
        backend = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece(cleanup=False)
        backend.train_from_iterator(CORPUS, trainers.WordPieceTrainer(**trainer))
    elif kind == "pieces":
        backend = _sentence_pieces(trainer)
    else:
        backend = _byte_pairs(kind, trainer)
    has_start = kind in ("pieces", "llama 3")
    if has_start:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    template = INST if kind == "pieces" else "{{ bos_token }}" * has_start + CHAT_ML
    end = "</s>" if kind in ("pieces", "unigram", "wordpiece") else "<|im_end|>"
    named = {"bos_token": "<s>", "eos_token": end, "unk_token": "<unk>", "pad_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **named
    )


def _byte_pairs(kind, trainer):
    backend = tokenizers.Tokenizer(models.BPE())
    pattern = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|" if kind == "llama 3" else r"|\p{N}|")
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    first = pre_tokenizers.Digits(individual_digits=True) if kind == "digits" else split
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "digits")
    backend.pre_tokenizer = pre_tokenizers.Sequence([first, byte_level])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, **trainer))
    return backend


def _sentence_pieces(trainer):
    """As Llama 2 has them, with a token for each byte to fall back on."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    text = [part.replace("🙂", "").replace("\n", " ") for part in CORPUS]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    options = trainer | {"special_tokens": SPECIAL + byte_tokens}
    learner.train_from_iterator(text, trainers.BpeTrainer(**options))
    learned = json.loads(learner.to_str())["model"]
    merges = list(map(tuple, learned["merges"]))
    backend = transformers.LlamaTokenizer(learned["vocab"], merges).backend_tokenizer
    backend.add_special_tokens(SPECIAL)
    return backend


def their_model(folder, name, dtype=torch.float32, save_options=None, tokenizer=None, **changes):
    model_type, kind, settings = MODELS[name]
    tokenizer, settings = their_tokenizer(tokenizer or kind), settings | changes
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer) + settings.pop("padding", 0),
        num_hidden_layers=2,
        hidden_size=32,
        intermediate_size=96,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        eos_token_id=tokenizer.eos_token_id,
        **settings,
    )
    model = randomise(transformers.AutoModelForCausalLM.from_config(config)).eval()
    for parameter in model.parameters():
        parameter.data.copy_(parameter.data.to(dtype))
    copy.deepcopy(model).to(dtype).save_pretrained(folder, **save_options or {})
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def their_reply(model, tokenizer, messages, tokens=12):
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0].tolist()
    ids = output[inputs.input_ids.shape[1] :]
    return [token for token in ids if token != tokenizer.eos_token_id]
