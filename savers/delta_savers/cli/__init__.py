"""The `delta-savers` command."""

from delta_savers.cli import changing, listing, moving, reading  # noqa: F401  (each adds its commands)
from delta_savers.cli.commands import app


def main() -> None:
    app(prog_name="delta-savers")
