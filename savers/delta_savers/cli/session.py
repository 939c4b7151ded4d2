"""What the commands share: finding the database, asking before a change, and exit codes."""

import enum
import functools
import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import typer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from typer import Argument, Option

from delta_cache import RedisCache
from delta_savers import config as config_file
from delta_savers.cli import output
from delta_savers.lifecycle.states import NotFoundError
from delta_savers.model.errors import BrokenHistoryError, SettingError, StorageError
from delta_savers.model.marker import without
from delta_savers.model.options import scheme_of
from delta_savers.savers.base import DeltaSaver
from delta_savers.savers.opening import open_saver
from delta_savers.savers.sqlite import SqliteSaver

_SCHEME = re.compile(r"\s*(sqlite3?|postgres(?:ql)?|memory|rediss?)(\+\w+)?:", re.IGNORECASE)


class Exit(enum.IntEnum):
    FAILED = 1
    BAD_ARGUMENTS = 2
    UNREACHABLE = 3
    NO_SUCH_THREAD = 4
    NOT_CONFIRMED = 5


def fail(code: Exit, message: object) -> typer.Exit:
    output.note(f"Error: {message}")
    return typer.Exit(code)


Where = Annotated[
    list[str] | None,
    Option("--where", metavar="KEY=VALUE", help="Only threads with this metadata. Repeat it to require several."),
]


def parse_where(given: Sequence[str] | None) -> dict[str, set[Any]] | None:
    """For the library's `where=`. A value matches that text, the number that JSON spells just so, and a boolean."""
    where: dict[str, set[Any]] = {}
    for key, equals, text in (condition.partition("=") for condition in given or ()):
        if not key or not equals:
            raise SettingError("--where takes KEY=VALUE, such as user_id=42")
        if key in where:
            raise SettingError(f"--where names {key!r} twice, and a thread has only one value for it")
        where[key] = {text}
        if text.lower() in ("true", "false"):
            where[key].add(text.lower() == "true")
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(text), int | float) and json.dumps(value, allow_nan=False) == text:
                where[key].add(value)
    return where or None


def _check_database(database: str | None, schema: str | None, schema_hint: str) -> None:
    """Refuse what would else be taken for a file's name, or be ignored. None is a database that a config names."""
    if database and (found := _SCHEME.match(database)) and not scheme_of(database):
        raise SettingError(
            f"The database starts with {found[0].strip()} but is no URL, such as postgresql://host/name or "
            "sqlite:///agent.db. For a file of that name, put ./ before it."
        )
    if schema and not scheme_of(database or "").startswith("postgres"):
        instead = "and this database is not one" if database else "and a config has postgres_schema for it"
        raise SettingError(f"A schema goes with a Postgres URL, {instead}.{schema_hint}")


def is_address(text: str) -> bool:
    """Whether an argument looks like a server's or a database's address. It may hold a password: never print it."""
    known = scheme_of(text).partition("+")[0] in ("sqlite", "postgres", "postgresql", "memory", "redis", "rediss")
    return known or bool(re.search(r"(^|\s)(password|dbname)\s*=|://[^/]*:.*@", text))


def load(option: str, reference: str) -> Any:
    """The object at `module:attr`, or what it returns if it is a function."""
    module, _, attribute = reference.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
        return found() if inspect.isfunction(found) else found
    except Exception as error:
        raise SettingError(f"{option} takes module:attr, and {reference!r} did not load: {error}") from None


@dataclass
class Session:
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[DATABASE] [THREAD]...", help="A URL or a SQLite path, unless --config is given."),
    ] = None
    config: Annotated[str | None, Option(help="A config.yaml that names the database.")] = None
    schema: Annotated[str | None, Option(help="The Postgres schema.")] = None
    cache: Annotated[str | None, Option(help="The workers' Redis URL, so that changes purge it.")] = None
    cache_prefix: Annotated[str, Option(help="The workers' Redis key prefix.")] = "delta-savers"
    serde: Annotated[str | None, Option(help="module:attr of the serializer, for an encrypted database.")] = None
    timeout: Annotated[float, Option(help="Seconds to wait for a lock or a statement.")] = 600
    json: Annotated[bool, Option("--json", help="Print JSON.")] = False
    schema_hint: ClassVar[str] = ""

    def __post_init__(self) -> None:
        self.stack = ExitStack()
        self.threads = list(self.arguments or ())
        if not self.config and not self.threads:
            raise SettingError("Name a database: a URL, a SQLite path, or --config config.yaml")
        self._database = None if self.config else self.threads.pop(0)
        _check_database(self._database, self.schema, self.schema_hint)

    def open(self, *, writing: bool = False, trusted: bool = False) -> DeltaSaver:
        """Only a `trusted` saver builds the classes that stored data names, which runs their code."""
        options: dict[str, Any] = {"mode": "delta", "read_only": not writing, "timeout": self.timeout}
        if self.serde:
            options["serde"] = load("--serde", self.serde)
        elif not trusted:
            options["serde"] = JsonPlusSerializer(allowed_msgpack_modules=None)
        if self.cache and writing:
            options["cache"] = self.stack.enter_context(closing(RedisCache(self.cache, key_prefix=self.cache_prefix)))
        elif not (self.config and writing):
            options["cache"] = None
        if self._database is None:
            saver = config_file.load(self.config or "").open(retention=None, **options)
        elif scheme_of(self._database):
            saver = open_saver(self._database, schema=self.schema, **options)
        elif re.search("password=|:.*@", self._database):
            raise SettingError("The database is neither a file nor a URL such as postgresql://...")
        else:
            saver = SqliteSaver(self._database, **options)
        return self.stack.enter_context(saver)

    def named(
        self, saver: DeltaSaver, count: int | None = None, every: bool = False, where: Sequence[str] | None = None
    ) -> list[str]:
        """The threads on the command line, which must exist; or all that there are; or those that `where` picks."""
        ids = self.chosen(saver, count, every, where)
        for thread_id in self.threads[: 1 if count else None]:
            if saver.thread_mode(thread_id) is None:
                raise fail(Exit.NO_SUCH_THREAD, f"There is no thread {thread_id}")
        return ids

    def chosen(
        self, saver: DeltaSaver, count: int | None = None, every: bool = False, where: Sequence[str] | None = None
    ) -> list[str]:
        """As `named`, but a thread need not exist."""
        if (every or where) and self.threads:
            raise SettingError(f"Name threads or use {'--where' if where else '--all'}, not both")
        if every or where:
            ids = [info.thread_id for info in saver.threads(where=parse_where(where))]
            if where and not ids:
                output.note(f"No thread has the metadata {' and '.join(where)}.")
            return ids
        if not self.threads or count not in (None, len(self.threads)):
            raise SettingError(
                f"Name {count} thread(s)"
                if count
                else "Name one or more threads, or pick them with an option such as --where"
            )
        for thread_id in self.threads[: 1 if count else None]:
            if is_address(thread_id) and saver.thread_mode(thread_id) is None:
                raise SettingError("A database's address is in the place of a thread id. A command takes one database.")
        return self.threads

    def no_threads(self) -> None:
        if self.threads:
            raise SettingError("This command takes the database and no thread")

    def report(self, rows: Sequence[Mapping[str, Any]], summary: str) -> None:
        if self.json:
            output.as_json(rows)
        else:
            output.table([without(row, "error") for row in rows])
            output.note(summary)


@dataclass
class Change(Session):
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would change, and change nothing.")] = False
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False

    def confirmed(self, saver: DeltaSaver, question: str, trusted: bool = False) -> DeltaSaver:
        """The saver to work with: the read-only one for a dry run, else a writing one, once the user agrees."""
        if self.dry_run:
            return saver
        self.ask(f"{question} in {saver.status()['location']}?")
        return self.open(writing=True, trusted=trusted)

    def ask(self, question: str) -> None:
        try:
            if not self.yes:
                typer.confirm(output.literal(question), abort=True, err=True)
        except typer.Abort:
            raise fail(
                Exit.NOT_CONFIRMED, "Not confirmed, so nothing changed. Use --yes to skip the question."
            ) from None

    def finish(self, saver: DeltaSaver, rows: Sequence[Mapping[str, Any]], summary: str) -> None:
        self.report(rows, f"Dry run, nothing changed: {summary}" if self.dry_run else summary)
        if saver.stats()["errors"]:
            raise fail(Exit.UNREACHABLE, "The database was changed, but Redis could not be purged")
        if refusals := [row["error"] for row in rows if row.get("error")]:
            for refusal in refusals:
                output.note(refusal)
            raise fail(Exit.FAILED, f"{output.counted(len(refusals), 'thread')} left unchanged")


def with_session(command: Callable[..., None]) -> Callable[..., None]:
    """Spread the command's first parameter into the shared options, and turn each error into one line."""
    first, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(first.annotation).parameters

    @functools.wraps(command)
    def run(**values: Any) -> None:
        try:
            session = first.annotation(**{name: values.pop(name) for name in shared})
            with session.stack:
                command(session, **values)
        except (typer.Exit, BrokenPipeError):
            raise
        except NotFoundError as error:
            raise fail(Exit.NO_SUCH_THREAD, error) from None
        except StorageError as error:
            raise fail(Exit.UNREACHABLE, error) from None
        except Exception as error:
            bad = isinstance(error, ValueError | ImportError) and not isinstance(error, BrokenHistoryError)
            raise fail(Exit.BAD_ARGUMENTS if bad else Exit.FAILED, error) from None

    parameters = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in (*own, *shared.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
