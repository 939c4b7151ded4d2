"""Connection strings, and keeping their passwords out of everything that we say."""

import re
from urllib.parse import unquote

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from delta_savers.errors import SettingError

_DEFAULTS = {
    "connect_timeout": 5,
    # Without these, a call to a host that has vanished waits for hours.
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
}


def parse(url: str) -> dict[str, str]:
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
    return {key: str(value) for key, value in (_DEFAULTS | parameters).items()}


def scrubbed(error: BaseException, password: str | None) -> str:
    """The error's first line, with no password in it."""
    text = str(error).strip().partition("\n")[0]
    for secret in {password, unquote(password)} if password else ():
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
    return text
