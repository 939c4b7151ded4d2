"""A state machine that does the same things to one of our savers in delta mode and to the official one in full mode."""

import pytest

pytest.register_assert_rewrite("tests.machine.rules", "tests.machine.sides")
