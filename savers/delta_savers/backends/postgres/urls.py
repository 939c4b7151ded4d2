"""Connection strings, and keeping their passwords out of everything that we say."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from delta_savers.model.errors import SettingError

_KEEPALIVES = {
    # Without these, an idle connection to a host that has vanished stays in the pool for hours.
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
}


def parse(url: str, read_only: bool, timeout: float) -> dict[str, str]:
    """libpq's parameters for a URL or a `key=value` string."""
    url = url.strip()
    if driver := re.match(r"postgres(ql)?(\+\w+)?://", url, re.IGNORECASE):
        rest = url[driver.end() :]
        authority, _, path = rest.partition("/")
        # libpq would take part of the password for the host or the database, and name it in its errors.
        if authority.count("@") > 1 or "@" in path.partition("?")[0]:
            raise SettingError("The Postgres URL is ambiguous: percent-encode the @ or / in its password")
        if driver[2] == "+asyncpg":
            rest = re.sub(r"([?&])ssl=", r"\1sslmode=", rest)
        url = f"postgresql://{rest}"
    try:
        parameters = conninfo_to_dict(url)
    except ProgrammingError as error:
        unknown = re.search(r'invalid URI query parameter: "(\w+)"', str(error))
        cause = f"libpq has no option {unknown[1]!r}" if unknown else "check its form and percent-encoding"
        raise SettingError(f"The Postgres URL is not valid: {cause}") from None
    if not re.fullmatch(r"[\d,]*", str(parameters.get("port", ""))):
        raise SettingError("The Postgres URL is not valid: its port is not a number")
    parameters = _defaults(parameters, read_only, timeout) | parameters
    if not re.fullmatch(r"-?\d+(\.\d*)?", str(parameters["connect_timeout"]).strip()):
        raise SettingError("connect_timeout, in the Postgres URL or in PGCONNECT_TIMEOUT, is not a number")
    return {key: str(value) for key, value in parameters.items()}


def connecting_within(parameters: Mapping[str, str], seconds: float) -> dict[str, Any]:
    """The parameters for an attempt to connect that has only `seconds` left. To libpq, zero means no limit."""
    given, left = int(float(parameters["connect_timeout"])), max(math.ceil(seconds), 1)
    return {**parameters, "connect_timeout": min(given, left) if given > 0 else left}


def _defaults(given: Mapping[str, Any], read_only: bool, timeout: float) -> dict[str, Any]:
    """Ours give way to libpq's environment variables, as they do to the URL."""
    defaults: dict[str, Any] = dict(_KEEPALIVES)
    hosts = str(given.get("host") or os.environ.get("PGHOST", "")).count(",") + 1
    # It applies to each host. One that is down must leave time for the others, and for a second round.
    each_host = math.ceil(timeout if hosts == 1 else min(timeout / hosts / 2, 5))
    defaults["connect_timeout"] = os.environ.get("PGCONNECT_TIMEOUT", each_host)
    if hosts > 1 and not read_only and "PGTARGETSESSIONATTRS" not in os.environ:
        defaults["target_session_attrs"] = "read-write"
    return defaults


def scrubbed(error: BaseException, password: str | None) -> str:
    """The error's first line, with no password in it."""
    text = str(error).strip().partition("\n")[0]
    for secret in {password, unquote(password)} if password else ():
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text
