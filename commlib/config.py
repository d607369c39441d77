"""Options, from arguments, COMMLIB_* variables and a config file, in that order of strength."""

from __future__ import annotations

import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from commlib.arrays import parse_device
from commlib.errors import ConfigError, UsageError

_PREFIX = "COMMLIB_"


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `init`. Each can also be an argument, a COMMLIB_* variable or a file's key.

    `backend` is "auto", "mpi", "torch", "nccl", "local" or a plug-in's name.
    `timeout` is the seconds for start-up, and for every call that passes no timeout.
    `device` is this rank's GPU, as "cuda:N" or an index, or "cpu" for no GPU.
    `host_backend` carries the headers and host arrays of "nccl", and a plug-in's addresses.
    `max_message_bytes` is the size past which a sender refuses a message.
    `max_buffered_bytes` is the room for messages that arrive before their receive.
    `trace` is a folder in which each rank records its calls.
    `on_gpu_failure` is "raise", or "exit" to end the process after a failed GPU transfer.
    `shared_memory` says whether ranks of one host talk through shared memory.
    `on_peer_loss` is "fail", or "isolate" to go on without a lost rank.
    """

    backend: str = "auto"
    timeout: Annotated[float, msgspec.Meta(gt=0)] = 600.0
    device: str | int | None = None
    host_backend: str = "auto"
    max_message_bytes: Annotated[int, msgspec.Meta(ge=1024, le=1 << 60)] = 256 << 30
    max_buffered_bytes: Annotated[int, msgspec.Meta(ge=0, le=1 << 60)] = 1 << 30
    trace: str | None = None
    on_gpu_failure: Literal["raise", "exit"] = "raise"
    shared_memory: bool = True
    on_peer_loss: Literal["fail", "isolate"] = "fail"


ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}  # which YAML takes too
_KEYS = Config.__struct_fields__
_EXPECTED = {
    "backend": "a backend's name",
    "timeout": "a number of seconds above 0",
    "device": '"cpu", "cuda", "cuda:N" or a GPU index',
    "host_backend": "a backend's name",
    "max_message_bytes": "a whole number of bytes, at least 1024",
    "max_buffered_bytes": "a whole number of bytes",
    "trace": "the path of a folder",
    "on_gpu_failure": '"raise" or "exit"',
    "shared_memory": "true or false",
    "on_peer_loss": '"fail" or "isolate"',
}


def nearest(word: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown word."""
    known = sorted(known)
    close = get_close_matches(word.lower(), known, n=1, cutoff=0.5)
    return f"; did you mean {close[0]!r}?" if close else f"; choose from {', '.join(known)}"


def _value(key: str, given: Any, source: str) -> Any:
    value = given.strip() if isinstance(given, str) else given
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "item"):  # a NumPy number
        value = value.item()
    try:
        if key == "device" and value is not None:
            parse_device(value)
            value = str(value)
        elif key == "trace" and str(value).lower() in ("true", "1", "false", "0", ""):
            value = "commlib-trace" if str(value).lower() in ("true", "1") else None
        elif key == "shared_memory" and isinstance(value, str):
            value = _SWITCHES.get(value.lower(), value)
        elif key.endswith(("backend", "failure", "loss")) and isinstance(value, str):
            value = value.lower()
        return getattr(msgspec.convert({key: value}, Config, strict=False), key)
    except (msgspec.ValidationError, UsageError):
        raise ConfigError(f"{source}: {key} must be {_EXPECTED[key]}, not {given!r}") from None


def _checked(values: Mapping[Any, Any], source: str) -> dict[str, Any]:
    checked = {}
    for key, value in values.items():
        if key not in _KEYS:
            raise ConfigError(f"{source}: {key!r} is not an option{nearest(str(key), _KEYS)}")
        if value is not None:
            checked[key] = _value(key, value, source)
    return checked


def _table(document: Any, source: str) -> dict[str, Any]:
    """The keys at the top, or in a `commlib` table of a file that holds other things too."""
    if isinstance(document, Mapping) and "commlib" in document:
        if "backend" in document and "backend" not in (document["commlib"] or ()):
            raise ConfigError(
                f"{source}: backend stands outside the commlib table; move it inside, or set it "
                "there too if the outer one is not commlib's"
            )
        document = document["commlib"]
    if document is not None and not isinstance(document, Mapping):
        raise ConfigError(f"{source}: expected keys and values, not a {type(document).__name__}")
    return _checked(document or {}, source)


def _once(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    table: dict[Any, Any] = {}
    for key, value in pairs:
        if key in (*_KEYS, "commlib") and key in table and table[key] != value:
            raise ValueError(f"{key} is given twice, as {table[key]!r} and {value!r}")
        table[key] = value
    return table


def _yaml(text: str) -> Any:
    try:
        import yaml
    except ImportError:
        raise ValueError("reading YAML needs PyYAML; install commlib's yaml extra") from None

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            plain = [pair for pair in node.value if isinstance(pair[1], yaml.ScalarNode)]
            _once((key.value, value.value) for key, value in plain)
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(error) from None


def _read(path: Path) -> Any:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
        match path.suffix.lower():
            case ".toml":
                return tomllib.loads(text)
            case ".json":
                return json.loads(text, object_pairs_hook=_once)
            case ".yaml" | ".yml":
                return _yaml(text)
        raise ValueError("its name must end in .toml, .json, .yaml or .yml")
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None


def amended(settings: Config, arguments: Mapping[str, Any]) -> Config:
    return msgspec.structs.replace(settings, **_checked(arguments, "arguments"))


def resolve(config: ConfigSource | None, arguments: Mapping[str, Any]) -> Config:
    variables = {
        name: value for name, value in os.environ.items() if name.startswith(_PREFIX) and value
    }
    named = variables.pop(f"{_PREFIX}CONFIG", None)
    values = _table(_read(Path(named)), named) if named else {}
    if isinstance(config, Config):
        defaults = Config()
        changed = {
            k: getattr(config, k) for k in _KEYS if getattr(config, k) != getattr(defaults, k)
        }
        values = _checked(changed, "config") | values
    elif isinstance(config, str | os.PathLike):
        values = _table(_read(Path(config)), os.fspath(config)) | values
    else:
        values = _table(config, "config") | values
    for name, value in variables.items():
        key = name.removeprefix(_PREFIX).lower()
        # Plug-ins and users have variables of their own, so only near misses are refused.
        if key in _KEYS or get_close_matches(key, (*_KEYS, "config"), cutoff=0.8):
            if key not in _KEYS:
                guess = get_close_matches(key, (*_KEYS, "config"))[0].upper()
                raise ConfigError(f"{name} is not an option; did you mean {_PREFIX}{guess}?")
            values[key] = _value(key, value, name)
    return Config(**values | _checked(arguments, "arguments"))
