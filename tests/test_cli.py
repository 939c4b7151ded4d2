"""The `delta-savers` command."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote, urlencode

import pytest
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from psycopg.conninfo import conninfo_to_dict
from typer.testing import CliRunner

from delta_savers import Retention, SettingError, from_config, open_saver
from delta_savers.cli.commands import app as cli
from tests.support.graphs import ask, echo, history, line, long_text, read, say, talk, thread

graph = line(echo)
serde = EncryptedSerializer.from_pycryptodome_aes(key=b"sixteen byte key")
GRAPH = ["--graph", f"{__name__}:graph"]
CHANGES = [
    ["convert", "t", *GRAPH],
    ["prune", "t"],
    ["expire", "--older-than", "0s"],
    ["delete", "t"],
    ["repack", "t"],
    ["vacuum"],
]


def run(command, where, *arguments, code=0, input=None):
    result = CliRunner().invoke(cli, [command, str(where), *arguments], input=input)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result


@pytest.fixture
def url(disk):
    app = disk.open().attach(graph)
    for name in ("t", "u"):
        talk(app, 7, name)
    if disk.kind == "sqlite":
        return disk.address
    return f"postgresql://?{urlencode(conninfo_to_dict(disk.address), quote_via=quote)}"


def test_reading(url, disk):
    before = disk.dump()
    status = run("status", url, "--json")
    assert (status["backend"], status["threads"], status["delta_threads"], status["checkpoints"]) == (
        disk.kind,
        2,
        2,
        42,
    )
    (row,) = run("threads", url, "--after", "t", "--json")
    assert list(row)[:5] == ["thread_id", "mode", "checkpoints", "bytes", "last_activity"] and row["thread_id"] == "u"
    assert run("threads", url).stdout.splitlines()[1].split()[:3] == ["t", "delta", "21"]
    for more in ([], GRAPH):
        assert [m["content"] for m in run("show", url, "t", "--json", *more)] == read(disk.open().attach(graph))
    assert "  re:6" in run("show", url, "t").stdout and "checkpoints" in run("status", url).stdout
    assert run("verify", url, "--json") == []
    assert disk.dump() == before


def test_changing(url, disk):
    saver = disk.open()
    app = saver.attach(graph)
    said = read(app)
    run("copy", url, "t", "v")
    (row,) = run("convert", url, "t", *GRAPH, "--yes", "--json")
    assert (row["thread_id"], row["converted"], row["error"]) == ("t", 21, None)
    assert [row["deleted"] for row in run("prune", url, "--all", "--keep-last", "2", "-y", "--json")] == [19] * 3
    run("repack", url, "--all", "--no-compact" if disk.compact else "--compact", input="y\n")
    run("delete", url, "u", "--yes")
    assert [(info.thread_id, info.mode) for info in saver.threads()] == [("t", "full"), ("v", "delta")]
    assert [(read(app, name), len(history(app, name))) for name in "tv"] == [(said, 2)] * 2
    assert run("expire", url, "--older-than", "1h", "--yes", "--json") == []
    assert len(run("expire", url, "--older-than", "0s", "--yes", "--json")) == 2
    assert disk.dump() == {}


def test_where_finds_a_number_and_its_text_and_nothing_like_them(new_database):
    sqlite = new_database("sqlite")
    saver, url = sqlite.open(), sqlite.address
    for name, user in {"number": 42, "text": "42", "padded": "042", "flag": True, "one": 1, "odd": "a=b"}.items():
        saver.attach(line(ask)).invoke(say("ask" if name == "text" else "hi"), thread(name, user=user))

    def found(command, *arguments):
        return [row["thread_id"] for row in run(command, url, *arguments, "--json")]

    expected = {
        "42": ["number", "text"],
        "042": ["padded"],
        "true": ["flag"],
        "True": ["flag"],
        "a=b": ["odd"],
        "4.2e1": [],
        "NaN": [],
    }
    assert {text: found("threads", "--where", f"user={text}") for text in expected} == expected
    assert found("threads", "--interrupted") == found("threads", "--sort", "size")[-1:] == ["text"]
    heading, number, text = run("threads", url, "--where", "user=42", "--column", "user").stdout.splitlines()
    assert (heading.split()[-1], text.split()[-2:], "*" in number) == ("user", ["*", "42"], False)
    assert found("prune", "--where", "user=42", "-y") == ["number", "text"]
    assert found("expire", "--older-than", "0s", "--where", "user=42", "--keep-interrupted", "-y") == ["number"]
    assert found("delete", "--where", "user=42", "-y") == ["text"]
    assert found("delete", "--where", "user=42", "-y") == []
    assert "1 already gone" in run("delete", url, "flag", "text", "one", "-y").stderr
    assert found("threads") == ["odd", "padded"]


def test_prune_and_repack_report_bytes(url, disk):
    def stored():
        return {info.thread_id: info.bytes for info in disk.open().threads(sizes=True)}

    for command, *arguments in [["repack", "--no-compact" if disk.compact else "--compact"], ["prune"]]:
        before, rows = stored(), run(command, url, "--all", "-y", "--json", *arguments)
        assert before == {row["thread_id"]: row["bytes_before"] for row in rows}
        assert before != stored() == {row["thread_id"]: row["bytes_after"] for row in rows}
    assert {row["thread_id"]: row["bytes"] for row in run("size", url, "--json")} == stored()


def test_what_the_reading_commands_print_fits_80_columns(new_database):
    sqlite, name = new_database("sqlite"), "3f2b8c1e-5a4d-4e6f-9b7a-1c2d3e4f5a6b"
    app = sqlite.open().attach(line(line(ask)))
    talk(app, 1, name)
    app.invoke(say("ask"), list(app.get_state_history(thread(name)))[1].config)
    last, *_, first = history(app, name)
    for expected, command, *arguments in [
        ("1 waiting at an interrupt", "threads"),
        ("bytes", "threads", "--sizes"),
        ("user_id", "threads", "--sort", "size", "--column", "user_id"),
        ("forks from", "history", name),
        ("waits at an interrupt", "history", name),
        ("  well?", "show", name),
        ("+   ask", "diff", name, first, last),
        ("messages", "size"),
    ]:
        printed = run(command, sqlite.address, *arguments).output
        assert expected in printed and max(map(len, printed.splitlines())) <= 80, printed


def test_a_dry_run_or_no_answer_changes_nothing(url, disk):
    before = disk.dump()
    for command, *arguments in CHANGES:
        assert "Dry run" in run(command, url, *arguments, "--dry-run").stderr
        for answer in ("n\n", ""):
            run(command, url, *arguments, input=answer, code=5)
    assert disk.dump() == before


def test_vacuum_shrinks_a_sqlite_file(new_database):
    sqlite = new_database("sqlite")
    with sqlite.open("full") as saver:
        talk(saver.attach(graph), 15, words=long_text)
        saver.prune(["t"])
    before = os.path.getsize(sqlite.address)
    printed = run("vacuum", sqlite.address, "--yes").stderr
    assert (after := os.path.getsize(sqlite.address)) < before / 5 and f"{before:,} to {after:,}" in printed


def test_errors_are_one_line_with_a_meaningful_code(url, disk):
    disk.sql(f"DELETE FROM {disk.writes_table} WHERE thread_id = 'u'")
    for code, command, *arguments in [
        (1, "show", "u"),
        (1, "copy", "t", "u"),
        (2, "prune"),
        (2, "expire", "--older-than", "30"),
        (2, "convert", "t", "--graph", "no.such:graph"),
        (4, "show", "nobody"),
        (4, "prune", "t", "nobody", "--yes"),
        (4, "show", "t", "--channel", "nothing"),
        (4, "show", "t", "--namespace", "nowhere"),
        (4, "history", "t", "--namespace", "nowhere"),
        (4, "diff", "t", "a", "b"),
        (2, "diff", "t", "a"),
        (2, "threads", "--sort", "name"),
        (2, "delete", "--yes"),
        (2, "delete", "t", "--where", "user=1", "--yes"),
        (2, "delete", "--where", "user", "--yes"),
        (2, "delete", "--where", "user=1", "--where", "user=2", "--yes"),
    ]:
        (printed,) = run(command, url, *arguments, code=code).output.splitlines()
        assert printed.startswith("Error: ")
    assert {row["kind"] for row in run("verify", url, "--json", code=1)} == {"broken_chain"}
    assert [bool(row["error"]) for row in run("prune", url, "--all", "--yes", "--json", code=1)] == [False, True]


def test_no_command_creates_a_database(tmp_path, new_database):
    postgres = new_database("postgres")
    (config := tmp_path / "config.yaml").write_text(
        f"database: {{backend: postgres, postgres_url: {json.dumps(postgres.address)}}}"
    )
    for command, *arguments in [["status"], ["threads"], ["show", "t"], ["verify"], ["copy", "t", "u"], *CHANGES]:
        assert "does not exist" in run(command, tmp_path / "new" / "a.db", *arguments, code=3).stderr
        assert "no checkpoint tables" in run(command, f"--config={config}", *arguments, code=3).stderr
    assert list(tmp_path.iterdir()) == [config]
    assert postgres.sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()") == []


def test_a_mistyped_argument_is_refused_and_creates_nothing(new_database, tmp_path, monkeypatch):
    sqlite = new_database("sqlite")
    talk(sqlite.open().attach(graph), 1)
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    for expected, command, where, *arguments in [
        ("is no URL", "migrate", sqlite.address, "postgres:/localdb"),
        ("is no URL", "migrate", sqlite.address, "SQLite:new.db"),
        ("in memory", "migrate", sqlite.address, "memory://"),
        ("in memory", "migrate", sqlite.address, ":memory:"),
        ("--target-schema", "migrate", sqlite.address, "new.db", "--schema", "s"),
        ("Postgres URL", "threads", sqlite.address, "--schema", "s"),
        ("standard input or output", "export", sqlite.address, "-"),
        ("not an export", "import", "new.db", __file__),
    ]:
        assert expected in run(command, where, *arguments, code=2).stderr
    assert list(here.iterdir()) == []
    assert "No thread has the metadata userid=42" in run("delete", sqlite.address, "--where", "userid=42").stderr


def test_moving_to_a_new_target(new_database, tmp_path):
    sqlite, postgres, file, new = new_database("sqlite"), new_database("postgres"), tmp_path / "f", tmp_path / "n.db"
    for name in "tu":
        talk(sqlite.open().attach(graph), 1, name)
    run("export", sqlite.address, str(file))
    for target in (str(new), f"postgresql://?{urlencode(conninfo_to_dict(postgres.address), quote_via=quote)}"):
        assert "2 copied" in run("migrate", sqlite.address, target, "--dry-run").stderr
        assert "2 copied" in run("import", target, str(file), "--dry-run").stderr
    assert not new.exists()
    assert postgres.sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()") == []
    file.write_bytes(file.read_bytes()[:-1])
    assert "1 of its 2 threads arrived" in run("import", new, str(file), code=2).stderr
    assert f"Target: sqlite {new}" in run("migrate", sqlite.address, str(new)).stderr


def test_status_has_the_retention_policy(tmp_path):
    with open_saver("memory://", retention=Retention(keep_last=3)) as saver:
        policy = {"keep_last": 3, "idle_seconds": None, "keep_interrupted": True, "grace_seconds": 10}
        assert saver.status()["retention"] == policy
    assert open_saver("memory://").status()["retention"] is None
    (config := tmp_path / "c.yaml").write_text("database: {backend: memory, checkpoint_retention: {idle: 1h}}")
    assert run("status", f"--config={config}", "--json")["retention_idle_seconds"] == 3600
    with pytest.raises(SettingError, match=r"expected a number, not False$"):
        from_config({"checkpoint_retention": {"keep_last": False}})


def test_show_has_a_nodes_error_and_size_says_what_it_leaves_out(new_database):
    def broken(state):
        raise RuntimeError("no quota")

    sqlite = new_database("sqlite")
    with pytest.raises(RuntimeError):
        talk(sqlite.open().attach(line(broken)), 1)
    assert "no quota" in run("show", sqlite.address, "t").stdout
    assert "largest 1 of" in run("size", sqlite.address, "--limit", "1").stderr


def test_stored_text_is_never_markup_or_an_escape(new_database):
    sqlite, hostile = new_database("sqlite"), "[red]x[/blue] \x1b]0;title\x07\x9b2J\r\u202e"
    app = sqlite.open().attach(graph)
    app.invoke({**say(hostile), "topic": {hostile: hostile}}, thread(hostile, user=hostile))
    last, *_, first = history(app, hostile)
    for command, *arguments in [
        ["threads", "--column", "user"],
        ["show", hostile, "--all"],
        ["diff", hostile, first, last],
        ["size"],
        ["delete", hostile, "--dry-run"],
    ]:
        printed = run(command, sqlite.address, *arguments).output
        assert r"[red]x[/blue] \x1b]0;title\x07\x9b2J\r\u202e" in printed
        assert printed.replace("\n", "").isprintable()


def test_an_encrypted_database_and_a_shared_redis(new_database, redis_url, redis_cache):
    sqlite = new_database("sqlite")
    talk(sqlite.open(serde=serde, cache=redis_cache).attach(graph), 2)
    assert "encrypted" in run("show", sqlite.address, "t", code=3).stderr
    assert len(run("show", sqlite.address, "t", "--serde", f"{__name__}:serde", "--json")) == 4
    assert redis_cache._client.keys(f"{redis_cache.key_prefix}*")
    run("delete", sqlite.address, "t", "--yes", "--cache", redis_url, "--cache-prefix", redis_cache.key_prefix)
    assert not redis_cache._client.keys(f"{redis_cache.key_prefix}*")


def test_the_installed_command_has_only_documented_commands():
    manual = (Path(__file__).parent.parent / "docs" / "operating.md").read_text()
    listed = subprocess.check_output([Path(sys.executable).with_name("delta-savers"), "--help"], text=True)
    for name in (command.name or command.callback.__name__ for command in cli.registered_commands):
        assert name in listed and f"| `{name}" in manual
