"""Write the config reference and the JSON Schema for editors, both from mingpt/config/schema.py."""

import json
from pathlib import Path
from typing import Any

from mingpt.config import Config
from mingpt.config.presets import ARCHITECTURES, SIZES

ROOT = Path(__file__).parent.parent
SECTIONS = {
    "data": "DataConfig",
    "model": "ModelConfig",
    "model.lora": "LoraConfig",
    "optimizer": "OptimizerConfig",
    "trainer": "TrainerConfig",
    "sample": "SampleConfig",
    "data.dataset, model.class, callbacks": "Component",
}
EXTENDS = "A shipped config's name, or a path: its keys are this one's defaults."


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    extends = {"type": ["string", "null"], "default": None, "description": EXTENDS}
    schema["properties"] = {"extends": extends} | schema["properties"]
    return schema


def type_name(field: dict[str, Any]) -> str:
    if "anyOf" in field:
        return " or ".join(map(type_name, field["anyOf"]))
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    names = {"array": "list", "object": "mapping", "string": "text"}
    kinds = field.get("type", "object")
    return " or ".join(names.get(k, k) for k in ([kinds] if isinstance(kinds, str) else kinds))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def keys_table(section: dict[str, Any]) -> str:
    rows = [
        [f"`{key}`", type_name(f), f"`{json.dumps(f['default'])}`" if "default" in f else "", text]
        for key, f in section["properties"].items()
        if (text := f.get("description"))
    ]
    return table(["key", "type", "default", "meaning"], rows)


def presets_table(presets: dict[str, dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        return f"{value:.3g}" if isinstance(value, float) else str(value).lower()

    keys = dict.fromkeys(key for preset in presets.values() for key in preset)
    rows = [[f"`{key}`", *(cell(p.get(key, "")) for p in presets.values())] for key in keys]
    return table(["", *presets], rows)


def reference_page() -> str:
    schema = json_schema()
    parts = [
        "# Config reference",
        "<!-- Written by `python -m scripts.config_docs`. Edit mingpt/config/schema.py. -->",
        "Every key. [Configs](configs.md) explains files, overrides and presets.",
        keys_table(schema),
    ]
    for heading, name in SECTIONS.items():
        section = schema["$defs"][name]
        parts += [f"## {heading}", section["description"], keys_table(section)]
    parts += ["## Architectures", presets_table(ARCHITECTURES), "## Sizes", presets_table(SIZES)]
    return "\n\n".join(parts) + "\n"


def generated_files() -> dict[Path, str]:
    return {
        ROOT / "docs" / "config-reference.md": reference_page(),
        ROOT / "configs" / "config.schema.json": json.dumps(json_schema(), indent=1) + "\n",
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8", newline="\n")
