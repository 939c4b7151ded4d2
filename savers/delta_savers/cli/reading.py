"""The commands that look into one thread."""

from datetime import UTC, datetime
from itertools import groupby
from typing import Annotated

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.types import ERROR
from typer import Option

from delta_savers.cli import output
from delta_savers.cli.commands import command, load_graph
from delta_savers.cli.output import counted, literal
from delta_savers.cli.session import Exit, Session, fail
from delta_savers.lifecycle.states import ThreadState
from delta_savers.model.errors import SettingError

GraphOption = Annotated[str | None, Option("--graph", help="module:attr of the graph, to use its reducers.")]
Namespace = Annotated[str | None, Option("--namespace", help="A subgraph's namespace, as show lists them.")]
_NOTES = {"waiting": "waits at an interrupt", "passed": "was interrupted here"}


@command
def history(
    session: Session,
    namespace: Namespace = None,
    limit: Annotated[int | None, Option(min=1, help="At most this many.")] = None,
) -> None:
    """List a thread's checkpoints, newest first."""
    saver = session.open()
    (thread_id,) = session.named(saver, 1)
    if not (found := saver.thread_history(thread_id, checkpoint_ns=namespace or "", limit=limit)):
        raise fail(Exit.NO_SUCH_THREAD, f"Thread {thread_id} has no checkpoint in namespace {namespace or ''!r}")
    if session.json:
        return output.as_json([info._asdict() for info in found])
    heading, *lines = output.table_lines(
        [
            {
                "checkpoint_id": c.checkpoint_id,
                "step": c.step,
                "time": output.cell(c.time).removeprefix(f"{datetime.now(UTC).year}-"),
                "node": ", ".join(c.nodes) or f"({c.source})",
            }
            for c in found
        ]
    )
    print(heading)
    for info, line in zip(found, lines, strict=True):
        print(line)
        if info.interrupt:
            print(f"  ^ {_NOTES[info.interrupt]}")
        if info.fork:
            print(f"  ^ forks from {literal(info.parent_id)}")
    output.note(f"{counted(len(found), 'checkpoint')}.")


@command
def show(
    session: Session,
    channel: Annotated[str | None, Option(help="Print this channel, in place of messages.")] = None,
    every: Annotated[bool, Option("--all", help="Print every channel, as for a thread with no messages.")] = False,
    checkpoint: Annotated[str | None, Option(help="A checkpoint id; the latest by default.")] = None,
    namespace: Namespace = None,
    graph: GraphOption = None,
) -> None:
    """Print a thread's state and open interrupts."""
    if every and channel is not None:
        raise SettingError("Use --channel or --all, not both")
    saver = session.open(trusted=bool(graph))
    (thread_id,) = session.named(saver, 1)
    state = saver.thread_state(
        thread_id, checkpoint, checkpoint_ns=namespace, graph=load_graph(graph) if graph else None
    )
    if channel is None and not every and "messages" in state.values:
        channel = "messages"
    if channel is not None and channel not in state.values:
        raise fail(Exit.NO_SUCH_THREAD, f"No channel {channel!r} has a value. These do: {', '.join(state.values)}")
    if not session.json:
        _print_state(state, channel)
        place = {"thread_id": thread_id, "checkpoint_ns": state.checkpoint_ns, "checkpoint_id": state.checkpoint_id}
        stored = saver.get_tuple({"configurable": place})
        for _, written, error in (stored and stored.pending_writes) or ():
            if written == ERROR:
                print("[error] A node raised after this checkpoint")
                output.value(str(error), "  ")
    elif channel is None:
        output.as_json(state._asdict())
    elif channel == "messages" and isinstance(found := state.values[channel], list):
        output.as_json([m if isinstance(m, BaseMessage) else {"type": "value", "content": m} for m in found])
    else:
        output.as_json(state.values[channel])


def _print_state(state: ThreadState, channel: str | None) -> None:
    if channel is not None:
        output.value(state.values[channel])
    for name, value in state.values.items() if channel is None else ():
        print(f"{literal(name)}:")
        output.value(value, "  ")
    for found in state.interrupts:
        print(literal(f"[interrupt] {getattr(found, 'id', '')}"))
        output.value(getattr(found, "value", found), "  ")
    if state.waiting and not state.interrupts:
        print("[interrupt]\n  A node is due to run: the graph stopped before it, or is still at work.")
    if unreduced := [name for name in state.unreduced if channel in (None, name)]:
        output.note(f"Shown as stored, since the reducer needs --graph: {', '.join(unreduced)}")
    if others := [name for name in state.values if channel not in (None, name)]:
        output.note(f"Other channels (--channel, --all): {', '.join(others)}")
    if namespaces := [ns for ns in state.namespaces if ns and ns != state.checkpoint_ns]:
        output.note("Subgraphs (--namespace):")
        for ns in namespaces:
            output.note(f"  {ns}")


@command
def diff(session: Session, graph: GraphOption = None) -> None:
    """Show what changed between two checkpoints: diff DATABASE THREAD A B."""
    if len(session.threads) != 3:
        raise SettingError("Name a thread and two of its checkpoint ids")
    saver = session.open(trusted=bool(graph))
    thread_id, first, second = session.named(saver, 3)
    found = saver.thread_diff(thread_id, first, second, graph=load_graph(graph) if graph else None)
    if session.json:
        return output.as_json([difference._asdict() for difference in found])
    for channel, differences in groupby(found, lambda difference: difference.channel):
        print(f"{literal(channel)}:")
        for _, change, item, before, after in differences:
            if item is not None and not isinstance(after if change == "added" else before, BaseMessage):
                print(f"  at {literal(item)}:")
            if change != "added":
                output.value(before, "- ")
            if change != "removed":
                output.value(after, "+ ")
    output.note(f"{counted(len(found), 'difference')}.")
