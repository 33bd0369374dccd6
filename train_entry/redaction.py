"""Removes secrets from text. Every message, log line and stored reason passes through `without_secrets`."""

import functools
import json
import os
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

_SECRET_NAME = re.compile(
    r"((^|_)(SECRET|TOKEN|(API|ACCESS|ACCOUNT|PRIVATE|SECRET|STORAGE)_?KEY(_ID)?|CONNECTION_STRING)"
    r"|PASSWORD|PASSWD|PASSPHRASE)$",
    re.IGNORECASE,
)
"""The names of variables that are surely secrets."""

_MAY_BE_SECRET = re.compile(
    rf"{_SECRET_NAME.pattern}|SECRET|PASSWORD|API_?KEY|ACCOUNT_?KEY|CREDENTIAL|WEBHOOK"
    r"|(TOKEN|(^|_)KEYS?|_(PASS|PAT|PWD|SAS|AUTH))(_?\d+)?$",
    re.IGNORECASE,
)
"""The names of variables that are taken for secrets, unless their values are evidently none."""

_NO_SECRET = re.compile(r"(?i:true|false)|\d?|\$\(\w+\)|/[a-z0-9_/-]+|/[\w/@-]*\.[\w./@-]*")
"""A flag, a reference to another variable, or a path. A key in base64 may begin with a slash, and is none of them."""
_ORDINARY = re.compile(
    r"[A-Za-z][a-z_]{0,14}\d{0,2}(, ?[A-Za-z][a-z_]{0,14}\d{0,2})*|\d{1,4}|[\w.][\w./-]*\.[a-z]{1,11}\d?"
)
"""Short plain words, a small number, or a relative path with an extension. No key looks so, but a password may."""
_PASSWORD_NAME = re.compile("PASS|PWD", re.IGNORECASE)
_PLACE_OF_A_SECRET = re.compile(r"_(FILE|PATH|DIR|URI|NAME|ARN)$", re.IGNORECASE)
_KNOWN_TOKEN = re.compile(
    r"\b(sk-[\w-]{32}|(hf|gh[opsu]|github_pat)_[A-Za-z0-9]{20}|(glpat|xox[abp])-[\w-]{20}|A[KS]IA[A-Z0-9]{16}\b)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY"
)

# A shorter value, such as `true`, would match ordinary words.
_SHORTEST_SECRET = 8
# Each pattern has three groups, of which the second is the secret.
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)([^\s/\"]{1,1000})(@)")
_URL_TOKEN = re.compile(r"(https?://)([\w.%-]{16,1000})(@)")
_PARAMETER = re.compile(
    r"((?:[?&](?:sig|signature|x-amz-(?:signature|security-token)|x-goog-signature|\w{0,20}token)"
    r"|\b(?:AccountKey|SharedAccessKey|password)|;Pwd)=|\bAuthorization\W{1,4}(?:Bearer|Basic) )([^\s&;'\"]+)()",
    re.IGNORECASE,
)
_IN_CONTEXT = (_URL_PASSWORD, _URL_TOKEN, _PARAMETER)
# In running text this would match a port and a path, so it is tried only on a variable's whole value.
_PASSWORD_WITH_SLASH = re.compile(r"\A([\w+]{1,30}://[^\s/:@]{0,200}:)(?!\d+/)(\S{1,1000})(@)")
_JSON_SECRET = re.compile(r'("\w{0,30}(?:key|secret|token|password)":\s*")([^"]+)(")', re.IGNORECASE)


def without_secrets(text: str) -> str:
    """Returns `text` with the environment's secrets replaced by their names, and with no credentials in its URLs."""
    for secret, name in _secrets(tuple(os.environ.items())):
        text = text.replace(secret, f"<{name}>")
    for pattern in _IN_CONTEXT:
        text = pattern.sub(r"\1***\3", text)
    return text


def is_secret_variable(name: str, value: str) -> bool:
    """Returns whether a variable's name or value is that of a secret, which an experiment may not set."""
    if _SECRET_NAME.search(name) or _KNOWN_TOKEN.search(value):
        return True
    is_plain = _NO_SECRET.fullmatch(value) or (_ORDINARY.fullmatch(value) and not _PASSWORD_NAME.search(name))
    return bool(_MAY_BE_SECRET.search(name)) and not (_PLACE_OF_A_SECRET.search(name) or is_plain)


def holds_credentials(value: str) -> bool:
    """Returns whether a URL or connection string has a password, token or signature in it."""
    return any(pattern.search(value) for pattern in (*_IN_CONTEXT, _PASSWORD_WITH_SLASH))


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
    # GOOGLE_APPLICATION_CREDENTIALS only names a file, and SORT_KEY may be a word that the log is full of.
    is_plain = re.fullmatch(r"/[^+=]*|[a-z_]{1,15}", value) and not re.search("SECRET|PASS|PWD", name, re.IGNORECASE)
    found = [match[2] for pattern in (*_IN_CONTEXT, _PASSWORD_WITH_SLASH) for match in pattern.finditer(value)]
    if _SECRET_NAME.search(name) or _KNOWN_TOKEN.search(value) or (_MAY_BE_SECRET.search(name) and not is_plain):
        found += [value, *(match[2] for match in _JSON_SECRET.finditer(value))]
    for secret in found:
        yield from (secret, unquote(secret))
        # A private key has several lines, and logs are read line by line.
        yield from (line.strip() for line in secret.replace("\\n", "\n").splitlines())
