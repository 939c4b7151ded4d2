"""One conversation in each mode on SQLite. It needs no server and no API key."""

import tempfile
import time
from pathlib import Path

from langchain.agents import create_agent
from rich.console import Console
from rich.progress import track
from rich.table import Table

from benchmarks.workloads import ScriptedModel, question, search
from delta_savers import CheckpointModeMismatchError, open_saver

TURNS = 100
THREAD = {"configurable": {"thread_id": "demo"}}
SETUPS = {"full": {}, "delta": {"mode": "delta"}, "delta, compact": {"mode": "delta", "compact": True}}


def main():
    console = Console(markup=False, highlight=False)
    agent = create_agent(ScriptedModel(), [search])
    table = Table("mode", "seconds", "MB on disk", "messages", title=f"{TURNS} turns of one agent")
    with tempfile.TemporaryDirectory() as folder:
        for name, options in SETUPS.items():
            path = Path(folder, f"{name}.db")
            with open_saver(f"sqlite:///{path}", **options) as saver:
                app, start = saver.attach(agent), time.perf_counter()
                for turn in track(range(TURNS), name, console=console, transient=True):
                    state = app.invoke({"messages": [question(turn)]}, THREAD)
                seconds, stats = time.perf_counter() - start, saver.stats()
            table.add_row(name, f"{seconds:.1f}", f"{path.stat().st_size / 1e6:.1f}", str(len(state["messages"])))
        console.print(table)
        console.print(f"\nstats() in delta mode: {stats}")
        console.print("\nOpening the delta thread in full mode:")
        with open_saver(f"sqlite:///{folder}/delta.db") as saver:
            try:
                saver.attach(agent).get_state(THREAD)
            except CheckpointModeMismatchError as error:
                console.print(f"  {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
