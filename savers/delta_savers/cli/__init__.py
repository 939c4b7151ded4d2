"""The `delta-savers` command."""

from delta_savers.cli import moving as moving
from delta_savers.cli.commands import app


def main() -> None:
    app(prog_name="delta-savers")
