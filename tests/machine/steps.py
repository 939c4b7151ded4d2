"""Choosing the machine's steps. Each is a rule's name and its arguments."""

from tests.machine.graph import ASKING, KINDS, SHAPES
from tests.machine.rules import UPDATES

DURABILITIES = ["async", "sync", "exit"]
OPERATIONS = ["prune", "prune", "convert", "repack", "copy_thread", "edit_what_was_read", "restart", "change_worker"]
EPISODES = [
    *["turn", "question", "operation"] * 3,
    *["fork", "replay", "update_state", "old_question", "overlap", "overlap", "parallel_calls", "second_answer"],
]


class Steps:
    """Deals choices from shuffled decks, so that even a short run meets most rules, kinds and shapes."""

    def __init__(self, chance):
        self.chance, self.decks = chance, {}

    def deal(self, cards):
        deck = self.decks.setdefault(tuple(cards), [])
        if not deck:
            deck += self.chance.sample(list(cards), len(cards))
        return deck.pop()

    def of(self, machine, pasted=0):
        """Endless steps, each chosen after the one before has been taken."""
        self.history = lambda: machine.oracle.history[""]
        if pasted:
            yield "paste", pasted, self.deal(DURABILITIES)
        while True:
            yield from getattr(self, self.deal(EPISODES) if self.history() else "turn")()

    def sometimes(self):
        return self.chance.random() < 0.5

    def how(self):
        """A durability, and whether the call is async."""
        return self.chance.choice(DURABILITIES), self.sometimes()

    def anywhere(self):
        return self.chance.randrange(len(self.history()))

    def answer(self, at=None):
        return "resume", self.deal(SHAPES) if self.chance.random() < 0.3 else None, *self.how(), at

    def turn(self):
        yield "turn", self.deal(KINDS), self.deal(SHAPES), *self.how()
        if self.history()[-1].next and self.sometimes():
            yield "replay", self.deal(DURABILITIES)

    def question(self):
        """An interrupt that waits through other changes, is answered, and may be answered again."""
        yield "turn", self.deal(ASKING), self.deal(SHAPES), *self.how()
        if self.sometimes():
            yield "update_state", "aside", self.deal(SHAPES)
        if self.sometimes():
            yield from self.operation()
        asked = len(self.history()) - 1
        yield self.answer()
        while self.chance.random() < 0.4:
            yield self.answer(asked)

    def old_question(self):
        if asked := [place for place, snapshot in enumerate(self.history()) if snapshot.interrupts]:
            yield self.answer(self.chance.choice(asked))

    def fork(self):
        yield "turn", self.deal(KINDS), self.deal(SHAPES), *self.how(), self.anywhere()

    def replay(self):
        yield "replay", self.deal(DURABILITIES), self.anywhere()

    def update_state(self):
        yield "update_state", self.deal(UPDATES), self.deal(SHAPES), self.anywhere() if self.sometimes() else None

    def overlap(self):
        waiting = self.deal([("sync",), ("exit",), ("exit", "exit", "exit"), ("exit", "sync"), ("sync", "exit")])
        yield "overlap", waiting, self.deal([*DURABILITIES, "update"]), self.deal(SHAPES)

    def parallel_calls(self):
        yield "send_to_one_subgraph", self.deal(SHAPES), self.deal(["sync", "exit"])

    def second_answer(self):
        """The node writes something else each time."""
        yield "turn", "ask_vary", self.deal(SHAPES), *self.how()
        asked = len(self.history()) - 1
        for _ in range(self.deal([2, 3, 5])):
            yield self.answer(asked)

    def operation(self):
        match rule := self.deal(OPERATIONS):
            case "prune":
                yield rule, self.deal([1, 1, 2, 5])
            case "convert" | "repack":
                yield rule, self.sometimes()
            case _:
                yield (rule,)
