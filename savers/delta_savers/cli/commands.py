"""The application, and what its commands share. Each command parses, calls the library and prints."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from langgraph.graph import StateGraph
from typer import Option

from delta_savers.cli.session import load, with_session

app = typer.Typer(
    help="See and maintain a database of LangGraph checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Every = Annotated[bool, Option("--all", help="Every thread in the database.")]


def command(function: Callable[..., None]) -> None:
    app.command()(with_session(function))


def load_graph(reference: str) -> Any:
    found = load("--graph", reference)
    return found.compile() if isinstance(found, StateGraph) else found
