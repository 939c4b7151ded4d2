"""The `database:` section of a YAML file, as DeerFlow writes it."""

import os
import re
from collections.abc import Mapping
from datetime import timedelta
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from delta_cache import Cache, RedisCache
from delta_cache.redis_cluster import RedisClusterCache
from delta_savers.codec.memo import Memos
from delta_savers.model import freeze
from delta_savers.model.errors import SettingError
from delta_savers.model.marker import Mode
from delta_savers.model.options import (
    DEFAULT_FREQUENCY,
    DEFAULT_MEMORY_LIMIT,
    DEFAULT_POOL_SIZE,
    DEFAULT_TIMEOUT,
    Retention,
    check_size,
    parse_duration,
)
from delta_savers.savers.base import DeltaSaver
from delta_savers.savers.memory import InMemorySaver
from delta_savers.savers.postgres import PostgresSaver
from delta_savers.savers.sqlite import SqliteSaver

_IGNORED = ("echo_sql", "pool_recycle", "command_timeout", "checkpoint_graph_cache")
_REDIS_VARIABLES = ("DEER_FLOW_CHECKPOINT_CACHE_REDIS_URL", "REDIS_URL")
_SQLITE_FILE = "deerflow.db"
_RENAMED = {
    "checkpointer": "the database section (backend, sqlite_dir, postgres_url)",
    "checkpoint_delta_snapshot_frequency": "database.checkpoint_delta.snapshot_frequency",
}


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


_word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_Number = Annotated[int, BeforeValidator(_not_a_flag)]
_Backend = Annotated[Literal["memory", "sqlite", "postgres"], _word]
_Size = Annotated[int, BeforeValidator(lambda value: check_size("a size", value))]
_Duration = Annotated[
    timedelta, BeforeValidator(lambda v: v if isinstance(v, timedelta) else parse_duration("a duration", str(v)))
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _as_typed(cls, section: Any) -> Any:
        """An empty value means the default, and `$NAME` comes from the environment."""
        if not isinstance(section, Mapping):
            return section
        given = {key: value for key, value in section.items() if key not in _IGNORED}
        for key in given.keys() - cls.model_fields.keys():
            if key in _RENAMED:
                raise ValueError(f"{key} is an older spelling; use {_RENAMED[key]}")
            meant = get_close_matches(str(key).lower(), cls.model_fields, 1)
            # With no space after its colon, a key takes its value with it, and that may be a password.
            name = re.split(r"[:=]", str(key))[0]
            raise ValueError(f"unknown key {name!r}" + (f"; did you mean {meant[0]!r}?" if meant else ""))
        return {key: _from_environment(key, value) for key, value in given.items() if value is not None}


_S = TypeVar("_S", bound=_Section)


def _from_environment(key: str, value: Any) -> Any:
    if not (isinstance(value, str) and (named := re.fullmatch(r"\$(\w+)|\$\{(\w+)\}", value.strip()))):
        return value
    if key == "checkpoint_channel_mode":
        raise ValueError("checkpoint_channel_mode must be full or delta; no environment variable selects it")
    if not (found := os.environ.get(name := named[1] or named[2])):
        raise ValueError(f"{key} is ${name}, but that environment variable is not set")
    return found


class DeltaConfig(_Section):
    snapshot_frequency: _Number = Field(default=DEFAULT_FREQUENCY, ge=1)


class CacheConfig(_Section):
    type: Annotated[Literal["memory", "redis"], _word] = "memory"
    max_entries: _Number | None = Field(default=None, ge=0)
    ttl_seconds: _Number = Field(default=86400, ge=0)
    key_prefix: str = ""
    redis_url: str = Field(default="", repr=False)
    redis_cluster: bool = False

    def open(self, memory_limit: int) -> Cache | None:
        if self.max_entries == 0:
            return None
        if self.type == "memory":
            return Memos(memory_limit, self.max_entries)
        if not (url := next(filter(None, (self.redis_url, *map(os.environ.get, _REDIS_VARIABLES))), None)):
            variables = " or ".join(_REDIS_VARIABLES)
            raise SettingError(f"A Redis cache needs database.checkpoint_cache.redis_url, or {variables} set")
        kind = RedisClusterCache if self.redis_cluster else RedisCache
        try:
            return kind(url.strip(), self.ttl_seconds, **({"key_prefix": p} if (p := self.key_prefix) else {}))
        except ValueError as error:
            raise SettingError(f"database.checkpoint_cache.redis_url: {error}") from None


class RetentionConfig(_Section):
    keep_last: _Number | None = Field(default=None, ge=1)
    idle: _Duration | None = None
    keep_interrupted: bool = Retention.keep_interrupted
    grace: _Duration = Retention.grace


class DatabaseConfig(_Section):
    """The `database:` section. docs/configuration.md lists the keys."""

    backend: _Backend = "memory"
    checkpoint_channel_mode: Annotated[Mode, _word] = "full"
    checkpoint_delta: DeltaConfig = DeltaConfig()
    checkpoint_cache: CacheConfig = CacheConfig()
    checkpoint_compact: bool = False
    checkpoint_timeout: Annotated[float, BeforeValidator(_not_a_flag)] = Field(default=DEFAULT_TIMEOUT, gt=0)
    checkpoint_memory_limit: _Size = DEFAULT_MEMORY_LIMIT
    checkpoint_retention: RetentionConfig = RetentionConfig()
    sqlite_dir: Annotated[str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, Path) else v)] = (
        ".deer-flow/data"
    )
    postgres_url: str = Field(default="", repr=False)
    postgres_schema: str = ""
    pool_size: _Number = Field(default=DEFAULT_POOL_SIZE, ge=1)

    def open(self, **overrides: Any) -> DeltaSaver:
        """A saver with these settings. Unlike `from_config`, this freezes nothing."""
        options: dict[str, Any] = {
            "mode": self.checkpoint_channel_mode,
            "snapshot_frequency": self.checkpoint_delta.snapshot_frequency,
            "compact": self.checkpoint_compact,
            "timeout": self.checkpoint_timeout,
            "memory_limit": self.checkpoint_memory_limit,
            "retention": Retention(**dict(self.checkpoint_retention)),
            **overrides,
        }
        if "cache" in overrides:
            return self._saver(options)
        cache = self.checkpoint_cache.open(check_size("memory_limit", options["memory_limit"]))
        saver = self._saver({**options, "cache": cache})
        saver._owns_cache = True
        return saver

    def _saver(self, options: dict[str, Any]) -> DeltaSaver:
        if self.backend == "memory":
            return InMemorySaver(**options)
        if self.backend == "sqlite":
            return SqliteSaver(Path(self.sqlite_dir, _SQLITE_FILE), **options)
        if not self.postgres_url:
            raise SettingError("database.backend is postgres, but database.postgres_url is not set")
        return PostgresSaver(self.postgres_url, schema=self.postgres_schema, pool_size=self.pool_size, **options)


class _CheckpointerConfig(_Section):
    """DeerFlow's older section. Where a file has both, DeerFlow keeps checkpoints in the database that this names."""

    type: _Backend
    connection_string: str = Field(default="", repr=False)
    postgres_schema: str = ""

    def disagreement(self, database: DatabaseConfig) -> str | None:
        if self.type != database.backend:
            return f"checkpointer.type is {self.type}, but database.backend is {database.backend}"
        if self.type == "sqlite":
            ours = Path(database.sqlite_dir, _SQLITE_FILE)
            if _real_path(self.connection_string) != _real_path(ours):
                return f"checkpointer.connection_string is not {ours}, the file in database.sqlite_dir"
        if self.type == "postgres":
            if _without_scheme(self.connection_string) != _without_scheme(database.postgres_url):
                return "checkpointer.connection_string differs from database.postgres_url"
            if self.postgres_schema != database.postgres_schema:
                return "checkpointer.postgres_schema differs from database.postgres_schema"
        return None


def _real_path(path: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(path))


def _without_scheme(url: str) -> str:
    return re.sub(r"(?i)^postgres(ql)?(\+\w+)?://", "", url.strip())


Source = str | os.PathLike[str] | Mapping[str, Any] | DatabaseConfig


def from_config(source: Source, **options: Any) -> DeltaSaver:
    """Open the saver that a config describes, and freeze its mode and cadence for this process.

    `options` are for what a file cannot hold, such as `serde=`.
    """
    saver = load(source).open(**options)
    freeze.freeze(saver.mode, saver.snapshot_frequency)
    return saver


def load(source: Source) -> DatabaseConfig:
    if isinstance(source, DatabaseConfig):
        return source
    if isinstance(source, Mapping):
        is_section = "database" not in source and any(_belongs_in_section(key) for key in source)
        return _parse({"database": source} if is_section else source, "")
    return _parse(_read(Path(source)), f"{source}: ")


def _belongs_in_section(key: Any) -> bool:
    return key in DatabaseConfig.model_fields or (isinstance(key, str) and key.startswith("checkpoint_"))


def _read(path: Path) -> Any:
    try:
        text = path.read_bytes()
        _refuse_repeats(path, yaml.compose(text, yaml.SafeLoader), top=True)
        return yaml.safe_load(text) or {}
    except OSError as error:
        raise SettingError(f"Cannot read the config file {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a password
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise SettingError(f"{path}, line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise SettingError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def _refuse_repeats(path: Path, node: Any, top: bool = False) -> None:
    """YAML keeps the last of two equal keys without a word."""
    seen = set()
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if not top or key.value in ("database", "checkpointer"):
            if str(key.value) in seen:
                raise SettingError(f"{path}, line {key.start_mark.line + 1}: {key.value} is set twice")
            seen.add(str(key.value))
            _refuse_repeats(path, value)


def _parse(document: Any, where: str) -> DatabaseConfig:
    if not isinstance(document, Mapping):
        raise SettingError(f"{where}expected sections such as `database:`, not a {type(document).__name__}")
    for key, value in document.items():
        beside_database = key == "checkpointer" and document.get("database")
        if key in _RENAMED and value is not None and not beside_database:
            raise SettingError(f"{where}{key} is an older spelling; use {_RENAMED[key]}")
        if key in DatabaseConfig.model_fields and key != "backend":
            raise SettingError(f"{where}{key} must be indented under `database:`")
        if key != "database" and isinstance(value, Mapping) and "checkpoint_channel_mode" in value:
            raise SettingError(f"{where}checkpoint_channel_mode is under {key!r}; it belongs under `database:`")
    database = _section(DatabaseConfig, "database", document, where, backend="sqlite")
    if document.get("checkpointer") is not None:
        older = _section(_CheckpointerConfig, "checkpointer", document, where)
        if disagreement := older.disagreement(database):
            raise SettingError(f"{where}{disagreement}. Make both sections name the database that holds the threads.")
    return database


def _section(model: type[_S], name: str, document: Mapping[str, Any], where: str, **defaults: str) -> _S:
    section = document.get(name) or {}
    if not isinstance(section, Mapping):
        raise SettingError(f"{where}{name} must hold `key: value` lines, with a space after each colon")
    try:
        return model.model_validate({**section, **{key: section.get(key) or value for key, value in defaults.items()}})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join((name, *map(str, first["loc"])))
        found = f", not {first['input']!r}" if re.fullmatch(r"[\w .+-]{1,40}", str(first["input"])) else ""
        found = "" if "; not " in first["msg"] else found
        raise SettingError(f"{where}{key}: {first['msg'].removeprefix('Value error, ')}{found}") from None
