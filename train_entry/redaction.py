"""Removes secrets from text. Every message, log line and stored reason passes through `without_secrets`."""

import functools
import json
import os
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

SECRET_NAME = re.compile(
    r"((^|_)(SECRET|TOKEN|(API|ACCESS|ACCOUNT|PRIVATE|SECRET|STORAGE)_?KEY(_ID)?|CONNECTION_STRING)"
    r"|PASSWORD|PASSWD|PASSPHRASE)$",
    re.IGNORECASE,
)
"""The names of variables that are surely secrets, which an experiment may not set."""

# This is wider than `SECRET_NAME`, since hiding too much costs little.
_MAY_BE_SECRET = re.compile(
    rf"{SECRET_NAME.pattern}|SECRET|TOKEN$|PASSWORD|API_?KEY|ACCOUNT_?KEY|_(KEY|PASS|PWD|SAS|AUTH|CREDENTIALS?)$",
    re.IGNORECASE,
)
# A shorter value, such as `true`, would match ordinary words.
_SHORTEST_SECRET = 8
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)([^\s/]{1,1000})(@)")
_SIGNED_PARAMETER = re.compile(
    r"((?:[?&](?:sig|signature|x-amz-(?:signature|security-token)|x-goog-signature|\w{0,20}token|password)"
    r"|\b(?:AccountKey|SharedAccessKey))=)([^\s&;'\"]+)()",
    re.IGNORECASE,
)
_IN_CONTEXT = (_URL_PASSWORD, _SIGNED_PARAMETER)


def without_secrets(text: str) -> str:
    """Returns `text` with the environment's secrets replaced by their names, and with no credentials in its URLs."""
    for pattern in _IN_CONTEXT:
        text = pattern.sub(r"\1***\3", text)
    for secret, name in _secrets(tuple(os.environ.items())):
        text = text.replace(secret, f"<{name}>")
    return text


@functools.lru_cache(maxsize=1)
def _secrets(environment: tuple[tuple[str, str], ...]) -> list[tuple[str, str]]:
    """Returns each spelling of each secret with its variable's name, the longest first, as one may hold another."""
    spellings = {
        spelling: name
        for name, value in environment
        for secret in _secrets_in(name, value)
        if len(secret) >= _SHORTEST_SECRET
        for spelling in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(os.fsencode(secret), safe=""))
    }
    return sorted(spellings.items(), key=lambda pair: -len(pair[0]))


def _secrets_in(name: str, value: str) -> Iterator[str]:
    # A variable such as GOOGLE_APPLICATION_CREDENTIALS only names a file, which a message may have to name too.
    is_path = value.startswith("/") and not SECRET_NAME.search(name) and not re.search("[+=]", value)
    if _MAY_BE_SECRET.search(name) and not is_path:
        yield value
        # A private key has several lines, and logs are read line by line.
        yield from (line.strip() for line in value.replace("\\n", "\n").splitlines())
    for pattern in _IN_CONTEXT:
        for match in pattern.finditer(value):
            yield from (match[2], unquote(match[2]))
