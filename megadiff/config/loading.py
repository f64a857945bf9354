"""From a YAML file and dotted overrides to a validated config."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from megadiff.config.schema import Config
from megadiff.errors import UserError

# A wheel holds the presets inside the package; a checkout holds them at its top.
_PACKAGED = Path(__file__).with_name("presets")
PRESETS = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[2] / "configs"
_NULLS = ("null", "~", "")


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to type: YAML's own guess turns `1.10` into 1.1."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in _NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
        return super().construct_mapping(node, deep)


def load_config(path: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read a YAML file, or the preset of that name, and apply `section.key=value` overrides."""
    path = _find(Path(path))
    with path.open("rb") as file:
        tree = _parse_yaml(file, str(path)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as `model:`, each with its keys")
    return config_from_dict(tree, overrides)


def config_from_dict(tree: Mapping[str, Any], overrides: Iterable[str] = ()) -> Config:
    sections: dict[str, Any] = {name: {} if keys is None else keys for name, keys in tree.items()}
    for override in overrides:
        key, equals, text = override.partition("=")
        section, _, name = key.partition(".")
        if not (equals and name):
            raise UserError(f"cannot read {override!r}; write an override as section.key=value")
        value = _parse_yaml(text, key) if text in _NULLS or text[0] in "[{" else text
        if isinstance(sections.setdefault(section, {}), dict):
            sections[section] = sections[section] | {name: value}
    try:
        return Config.model_validate(sections)
    except ValidationError as error:
        raise UserError(_explain(error.errors()[0])) from None


def dotted(config: Config) -> dict[str, Any]:
    """The config as {"section.key": value}."""
    tree = config.model_dump(mode="json")
    return {f"{section}.{key}": value for section in tree for key, value in tree[section].items()}


def _find(path: Path) -> Path:
    presets = {preset.stem: preset for preset in sorted(PRESETS.glob("*.yaml"))}
    if path.exists() and not path.is_dir():
        return path
    if str(path) in presets:
        return presets[str(path)]
    raise UserError(f"no config file {path}; give a YAML file or a preset: {', '.join(presets)}")


def _parse_yaml(source: Any, name: str) -> Any:
    try:
        return yaml.load(source, _TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None


def _explain(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"unknown config key {key}; {_suggest(key)}"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if len(error["loc"]) == 1:
        return f"{key} is a section: it must hold keys, not {error['input']!r}"
    return f"{key}={error['input']}: {error['msg']}"


def _suggest(key: str) -> str:
    known = list(dotted(Config())) if "." in key else list(Config.model_fields)
    moved = [other for other in known if other.partition(".")[2] == key.partition(".")[2] != ""]
    close = moved or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else "docs/configuration.md lists the keys"
