"""The options of `sample` and `chat`. Each means what the same key of a config's `sample` does."""

from typing import Annotated, Any

from typer import Context, Option

from mingpt.config import SampleConfig


def _option(key: str, *flags: str) -> Any:
    meaning = str(SampleConfig.model_fields[key].description)
    return Option(*flags, help=meaning.replace("Null:", "Default:").replace("`", ""))


NumSamples = Annotated[int | None, _option("num_samples", "-n", "--num-samples")]
MaxNewTokens = Annotated[int | None, _option("max_new_tokens")]
Temperature = Annotated[float | None, _option("temperature")]
TopK = Annotated[int | None, _option("top_k")]
TopP = Annotated[float | None, _option("top_p")]
MinP = Annotated[float | None, _option("min_p")]
RepetitionPenalty = Annotated[float | None, _option("repetition_penalty")]
Stop = Annotated[list[str] | None, _option("stop")]
Seed = Annotated[int | None, _option("seed")]
Cache = Annotated[bool | None, _option("cache", "--cache/--no-cache")]
ContextStride = Annotated[int | None, _option("context_stride")]


def given_in(context: Context) -> dict[str, Any]:
    keys = SampleConfig.model_fields.keys() - {"prompt"}
    return {k: v for k, v in context.params.items() if k in keys and v not in (None, ())}
