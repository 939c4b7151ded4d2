"""A damaged database raises. It never reads as a shorter conversation."""

import pytest
from langgraph.types import Command

from delta_savers import BrokenHistoryError
from tests.support.graphs import echo, history, line, long_text, read, say, talk, thread


@pytest.fixture
def damaged(disk):
    """A warm worker, what it said, and the checkpoint ids, newest first. The snapshot is the sixth."""
    warm = disk.open(snapshot_frequency=9).attach(line(echo))
    said = talk(warm, 6, words=long_text)
    return warm, said, list(history(disk.open().attach(line(echo))))


def assert_broken(disk, damaged, kind, checkpoint_id):
    warm, said, _ = damaged
    assert read(warm) == said
    saver = disk.open()
    for call in (read, lambda app: app.invoke(say("more"), thread())):
        with pytest.raises(BrokenHistoryError, match=f"Thread t: .*{checkpoint_id}") as error:
            call(saver.attach(line(echo)))
        assert error.value.thread_id == "t"
    before = disk.dump()
    assert kind in {problem.kind for problem in saver.verify()}
    assert disk.dump() == before


@pytest.mark.parametrize("place", [1, 2, 4])
def test_a_missing_ancestor(disk, damaged, place):
    disk.sql("DELETE FROM checkpoints WHERE checkpoint_id = ?", damaged[2][place])
    assert_broken(disk, damaged, "broken_chain", damaged[2][place])


def test_a_missing_write(disk, damaged):
    disk.sql(f"DELETE FROM {disk.writes_table} WHERE checkpoint_id = ?", damaged[2][1])
    assert_broken(disk, damaged, "broken_chain", damaged[2][1])


def test_a_lost_link(disk, damaged):
    disk.sql("UPDATE checkpoints SET parent_checkpoint_id = NULL WHERE checkpoint_id = ?", damaged[2][2])
    assert_broken(disk, damaged, "broken_chain", damaged[2][2])


def test_a_loop_of_links(disk, damaged):
    disk.sql("UPDATE checkpoints SET parent_checkpoint_id = ? WHERE checkpoint_id = ?", damaged[2][1], damaged[2][3])
    with pytest.raises(BrokenHistoryError, match="loop"):
        read(disk.open().attach(line(echo)))
    assert "broken_chain" in {problem.kind for problem in disk.open().verify()}


def test_a_garbled_write(disk, damaged):
    column = "value" if disk.kind == "sqlite" else "blob"
    disk.sql(f"UPDATE {disk.writes_table} SET {column} = ? WHERE checkpoint_id = ?", b"\x92\xc1", damaged[2][1])
    assert_broken(disk, damaged, "damaged_row", damaged[2][0])


def test_a_missing_snapshot(new_database, compact):
    postgres = new_database("postgres", compact)
    talk(postgres.open(snapshot_frequency=9).attach(line(echo)), 6)
    ids = list(history(app := postgres.open(cache=None).attach(line(echo))))
    postgres.sql("DELETE FROM checkpoint_blobs WHERE channel = 'messages'")
    for checkpoint_id in ids[:5]:
        with pytest.raises(BrokenHistoryError, match="snapshot of 'messages'"):
            read(app, thread(checkpoint_id=checkpoint_id))
    assert [problem.checkpoint_id for problem in app.checkpointer.verify()] == [ids[4]]


def test_one_of_a_tasks_writes_is_missing(disk):
    graph = line(lambda _: [Command(update=say("one")), Command(update=say("two"))])
    disk.open().attach(graph).invoke(say("go"), thread())
    parent = disk.open().get_tuple(thread()).parent_config["configurable"]["checkpoint_id"]
    disk.sql(f"DELETE FROM {disk.writes_table} WHERE checkpoint_id = ? AND idx = 0", parent)
    with pytest.raises(BrokenHistoryError, match="write to 'messages' is missing"):
        read(disk.open().attach(graph))
