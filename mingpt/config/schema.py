"""Every config key with its type, default and meaning. The reference page is made from these."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    model_validator,
)

from mingpt.config.data import DataConfig
from mingpt.config.presets import PRESETS
from mingpt.config.section import (
    BelowOne,
    Component,
    Conflict,
    Count,
    Name,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
)


class LoraConfig(Section):
    """Low-rank adapters: train these, and freeze the weights of `init_from`."""

    rank: Count = 8
    """The inner width of each adapter."""
    alpha: Positive = 16.0
    """An adapter's output is scaled by alpha / rank."""
    targets: Annotated[list[str], Field(min_length=1)] = ["c_attn", "c_proj", "c_fc"]
    """The linear layers to adapt, by the end of their names, such as `attn.c_proj`."""


class RopeScaling(Section):
    """Llama 3's way to a longer context: RoPE's slow channels turn more slowly still."""

    factor: Annotated[float, Field(ge=1)] = 8.0
    """How many times more slowly."""
    original_block_size: Count = 8192
    """The context that the model had before."""
    low_freq_factor: Positive = 1.0
    """A channel that turns fewer times than this within that context is slowed in full."""
    high_freq_factor: Positive = 4.0
    """One that turns more often than this is left as it is."""

    def conflicts(self) -> Iterator[Conflict]:
        if self.high_freq_factor <= self.low_freq_factor:
            keys = ("high_freq_factor", "low_freq_factor")
            yield keys, "high_freq_factor must be above low_freq_factor"


class ModelConfig(Section):
    """The network. The defaults shown are those of `arch: gpt2`."""

    arch: Literal["gpt2", "microgpt", "llama", "hybrid", "modern"] = "gpt2"
    """Defaults for the fields from `position` to `output_init`."""
    size: (
        Literal["gpt-nano", "gpt-micro", "gpt-mini", "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"]
        | None
    ) = None
    """Defaults for `n_layer`, `n_head` and `n_embd`. The gpt2 sizes also set `block_size`."""
    n_layer: Annotated[Count, Field(le=1024)] = 4
    """The number of blocks."""
    n_head: Count = 4
    """H, the number of attention heads."""
    n_kv_head: Count | None = None
    """Fewer key and value heads than H give grouped-query attention. Null: H."""
    n_embd: Annotated[Count, Field(le=2**17)] = 128
    """C, the width of the residual stream."""
    head_dim: Annotated[Count, Field(le=2**17)] | None = None
    """D, the size of a head. Null: C / H."""
    block_size: Annotated[Count, Field(le=2**20)] = 128
    """T, the longest context in tokens."""
    window: Count | None = None
    """A token attends to this many positions, its own included. Null: to all before it."""
    vocab_size: Count = 50257
    """V. A run takes it from the tokenizer, so write it only for a dataset that has none."""
    dropout: BelowOne = 0.0
    """Dropout on embeddings, attention weights and both residual branches."""
    attention: Literal["fused", "explicit"] = "fused"
    """The fastest kernel at hand, or always the written-out maths, for a debugger."""
    position: Literal["learned", "rope", "none"] = "learned"
    """A table of position embeddings, rotated queries and keys, or only the causal mask."""
    norm: Literal["layernorm", "rmsnorm"] = "layernorm"
    """The kind of every norm."""
    norm_gain: bool = True
    """Whether norms have learned parameters."""
    embedding_norm: bool = False
    """A norm after the embeddings."""
    final_norm: bool = True
    """A norm before the head."""
    qk_norm: bool = False
    """A norm on each head's queries and keys."""
    qk_gain: Annotated[Positive, Field(le=100)] = 1.0
    """Where the gains of those two norms start. Above 1, attention is sharper from the start."""
    token_shift: bool = False
    """Each sublayer also reads a learned share of the previous position's input."""
    layer_pattern: Annotated[str, Field(pattern="^[ac]{1,1024}$")] = "a"
    """A letter for each block, repeated as needed: `a` is attention, `c` a short convolution."""
    activation: Literal["gelu_tanh", "gelu", "relu", "relu2", "swiglu"] = "gelu_tanh"
    """The MLP's non-linearity."""
    mlp_ratio: Annotated[Positive, Field(le=1024)] = 4.0
    """The MLP's inner width, as a multiple of C."""
    bias: bool = True
    """Biases in the blocks' linear layers and in LayerNorms."""
    qkv_bias: bool = False
    """A bias on queries, keys and values even without `bias`, as in Qwen2."""
    tie_head: bool = True
    """The head shares its matrix with the token embeddings."""
    init_std: Annotated[Positive, Field(le=100)] = 0.02
    """The standard deviation of the first weights."""
    embedding_std: Annotated[Positive, Field(le=100)] | None = None
    """That of the token embeddings. Null, or with a tied head: `init_std`."""
    output_init: Literal["scaled", "normal", "zero"] = "scaled"
    """How `c_proj` starts: divided by √(2·n_layer), like the rest, or (an untied head too) at 0."""
    embedding_init: Literal["random", "counts"] = "random"
    """`counts` starts the embeddings and the head from which tokens follow which in the data."""
    norm_eps: Positive = 1e-5
    """Added to the variance in every norm."""
    rope_base: Annotated[float, Field(ge=1)] = 10000.0
    """The longest wavelength of RoPE, roughly, in positions over 2π."""
    rope_scaling: RopeScaling | None = None
    """Stretch RoPE as Llama 3 does."""
    init_from: Name | None = None
    """Fine-tune this MODEL. It supplies the fields above and the tokenizer."""
    lora: LoraConfig | None = None
    """Fine-tune with low-rank adapters."""
    class_: Component | None = Field(None, alias="class")
    """Your own module, in place of `GPT`."""
    block_class: Component | None = None
    """Your own module, in place of each `Block`."""
    attention_class: Component | None = None
    """Your own module, in place of each `CausalSelfAttention`."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_presets(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            for key, presets in PRESETS.items():
                fields = presets.get(str(fields.get(key)), {}) | fields
        return fields

    @property
    def head_size(self) -> int:
        return self.head_dim or self.n_embd // self.n_head

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def mlp_width(self) -> int:
        return max(1, round(self.mlp_ratio * self.n_embd))

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_size for heads in (self.n_head, self.kv_heads, self.kv_heads)]

    @property
    def has_qkv_bias(self) -> bool:
        return self.bias or self.qkv_bias

    @property
    def fc_width(self) -> int:
        """The MLP's first layer gives SwiGLU a gate beside each value."""
        return self.mlp_width * (2 if self.activation == "swiglu" else 1)

    def has_attention(self, block: int) -> bool:
        return self.layer_pattern[block % len(self.layer_pattern)] == "a"

    def std_of(self, layer: str) -> float:
        """The standard deviation of a layer's first weights."""
        if layer == "wte" and self.embedding_std and not self.tie_head:
            return self.embedding_std
        is_output = layer.endswith("c_proj")  # each of these adds to the residual stream
        if self.output_init == "zero" and (is_output or layer == "lm_head"):
            return 0.0
        if self.output_init == "scaled" and is_output:
            return self.init_std * (2 * self.n_layer) ** -0.5
        return self.init_std

    @property
    def has_own_code(self) -> bool:
        return bool(self.class_ or self.block_class or self.attention_class)

    def conflicts(self) -> Iterator[Conflict]:
        if self.block_class and self.token_shift:
            message = "token_shift rewires the built-in block. With a block_class, set it to false"
            yield ("token_shift", "block_class"), message
        if "c" in self.layer_pattern and (self.block_class or self.token_shift):
            message = "a convolution in layer_pattern goes with neither token_shift nor block_class"
            yield ("layer_pattern", "token_shift", "block_class"), message
        if self.lora and not self.init_from:
            yield ("lora",), "lora adapts trained weights: name them in init_from"
        if self.init_from and not {"n_embd", "n_head"} <= self.model_fields_set:
            return  # the shape is not known until the weights are read
        shape = ("n_embd", "n_head")
        if self.n_embd % self.n_head and not self.class_:  # which may have no heads
            yield shape, f"n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head})"
        elif self.position == "rope" and self.head_size % 2:
            size = "head_dim" if self.head_dim else "n_embd / n_head"
            yield (*shape, "head_dim"), f"RoPE needs an even {size}, not {self.head_size}"
        if self.n_head % self.kv_heads:
            message = f"n_head ({self.n_head}) must be a multiple of n_kv_head ({self.kv_heads})"
            yield ("n_kv_head", "n_head"), message


SCHEDULES = ("cosine", "linear", "constant", "wsd")
Schedule = Annotated[str, Field(pattern=rf"^({'|'.join(SCHEDULES)}|[^\x00]+\.py:\w+|[\w.]+:\w+)$")]


class OptimizerConfig(Section):
    """How gradients become updates."""

    name: Literal["adamw", "lion", "muon"] = "adamw"
    """`muon` updates the blocks' matrices and leaves the rest to AdamW, at the same rate."""
    learning_rate: Annotated[Positive, Field(le=1e30)] | None = None
    """The peak rate. Null: 0.3 / width up to 5e-3; 1e-4 to fine-tune, 1e-3 with LoRA; Lion: ÷ 5."""
    weight_decay: NonNegative = 0.1
    """Decoupled decay, never on biases, norms or embeddings."""
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)
    """The averaging rates of AdamW and Lion."""
    momentum: BelowOne = 0.9
    """Muon's Nesterov momentum."""
    schedule: Schedule = "cosine"
    """After warm-up: `cosine`, `linear`, `constant` or `wsd`. Or your own `file.py:function`."""
    warmup_iters: Natural = 100
    """Steps over which the rate climbs to its peak. If that is most of the run, a fifth of it."""
    decay_iters: Count | None = None
    """The step at which the decay ends. Null: `max_iters`."""
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.4
    """The share of the steps after warm-up over which `wsd`, having held the peak, falls."""
    min_lr_fraction: Share = 0.1
    """Where the decay ends, as a share of the peak."""
    lr_scale: dict[Literal["embedding", "head", "vector"], NonNegative] = {}
    """Factors on the rate by role: `embedding`, `head`, `vector` (biases and gains)."""
    class_: Component | None = Field(None, alias="class")
    """Any `torch.optim.Optimizer`, such as `{path: "torch.optim:SGD"}`, in place of `name`."""

    @property
    def has_own_schedule(self) -> bool:
        return self.schedule not in SCHEDULES


Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:[0-9]{1,2})?)$")]


class TrainerConfig(Section):
    """The loop."""

    max_iters: Count = 2000
    """The number of optimiser steps."""
    minutes: Annotated[Positive, Field(le=10**6)] | None = None
    """In place of `max_iters`: the run measures its speed, and takes the steps that fit."""
    batch_size: Annotated[Count, Field(le=2**20)] = 16
    """B, the examples of one step, over all devices."""
    micro_batch_size: Count | None = None
    """Run the batch in parts of this size, to fit memory. The maths stays the same."""
    sequence_length: Count | None = None
    """Train and validate on windows this long, while the model keeps its `block_size`."""
    grad_norm_clip: NonNegative | None = 1.0
    """The largest gradient norm. Null or 0: no clipping."""
    token_noise: BelowOne = 0.0
    """The share of input tokens that are replaced by random ones. It holds off overfitting."""
    eval_interval: Count = 250
    """Steps between evaluations. The first and the last step are always evaluated."""
    eval_tokens: Count = 32768
    """The size of the fixed validation subset behind `val_loss`."""
    patience: Count | None = None
    """Stop early after this many evaluations in a row without a better `val_loss`."""
    checkpoint_interval: Count = 250
    """Steps between saves of `last`."""
    snapshots: Annotated[Natural, Field(le=10_000)] = 0
    """Also keep this many `step-N` files, spread over the run."""
    history_mb: NonNegative = 20.0
    """Room for earlier weights, which give the page of `explain` its slider. 0: keep none."""
    log_interval: Count = 10
    """Steps between points of the training curves."""
    sample_interval: Natural | None = None
    """Steps between samples. Null: at evaluations, as time allows, and at the end. 0: never."""
    inspect_interval: Natural | None = None
    """Steps between histograms and attention maps. Null: as time allows. 0: never."""
    device: Device = "auto"
    """`auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of matrix products. Weights and optimiser state stay in float32."""
    kernels: Literal["auto", "plain", "v1"] = "auto"
    """Faster kernels for the same maths, none, or those with which a run of mingpt 0.1 resumes."""
    compile: bool = False
    """Run the model through `torch.compile`."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""

    @property
    def is_length_open(self) -> bool:
        """A run's own config has both keys, and there `max_iters` is what was measured."""
        return self.minutes is not None and "max_iters" not in self.model_fields_set


class SampleConfig(Section):
    """Samples during training, and this model's defaults afterwards."""

    prompt: str = ""
    """The text to continue."""
    num_samples: Annotated[Count, Field(le=10**6)] | None = None
    """Samples per prompt. Null: 1, or 10 for a list model."""
    max_new_tokens: Natural = 300
    """The longest continuation."""
    temperature: NonNegative = 0.8
    """Divides the logits. 0 always takes the likeliest token."""
    top_k: Count | None = None
    """Keep only this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Keep the fewest likeliest tokens that hold this much probability."""
    min_p: Share = 0.0
    """Drop tokens less likely than this share of the likeliest one."""
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    """Above 1, makes the tokens of the text so far less likely."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """End before the first of these strings."""
    seed: Natural | None = None
    """Null: different text each time."""
    cache: bool = True
    """Keep keys and values between tokens. The text is the same without, only slower."""
    context_stride: Count | None = None
    """How far a full window moves on. Null: half of `block_size`."""


class Config(Section):
    """One experiment."""

    name: Annotated[str, Field(pattern=r"^[^/\\\x00]*[^/\\.\x00][^/\\\x00]*$")] | None = None
    """Its folder under `runs/`. Null: the file's name, or for a `config.yaml` its folder's."""
    seed: Natural = 1337
    """Decides the first weights, the batches and dropout."""
    out_dir: Name | None = None
    """The run's folder. Null: a new `runs/<name>/<number>`."""
    data: DataConfig = Field(default_factory=DataConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    sample: SampleConfig = Field(default_factory=SampleConfig)
    callbacks: list[Component] = []
    """Your own Callback classes."""

    @property
    def can_start_from_counts(self) -> bool:
        return not (self.model.tie_head or self.model.class_ or self.data.dataset)

    @property
    def sequence_length(self) -> int:
        """The most tokens in one row of a batch."""
        return min(self.trainer.sequence_length or self.model.block_size, self.model.block_size)

    def flat(self) -> dict[str, Any]:
        """Every value by its dotted key, such as 'model.n_layer'."""
        values = self.model_dump(mode="json")
        for section in ("data", "model", "optimizer", "trainer", "sample"):
            values |= {f"{section}.{key}": value for key, value in values.pop(section).items()}
        return values

    def describing(self, model: object, dataset: object = None) -> "Config":
        """For a model that was built by hand: a copy whose `model` section is that model's."""
        own = getattr(model, "config", None)
        if self.model.model_fields_set and not isinstance(own, ModelConfig):
            return self
        if isinstance(own, ModelConfig):
            return self if self.model.class_ else self.model_copy(update={"model": own})
        known = {
            k: getattr(dataset, k) for k in ("block_size", "vocab_size") if hasattr(dataset, k)
        }
        return self.with_values("model", **known) if known else self

    def with_values(self, section: str, **values: Any) -> "Config":
        """A copy in which one section has other values, which are taken as valid."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
