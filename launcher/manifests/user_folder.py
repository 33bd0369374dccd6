"""Turns a user's name into the name of a folder, for `{user}` in the site's `output_root`."""

import hashlib
import re

_LONGEST = 120


def user_folder(user: str) -> str:
    """Returns one path segment that no other name gets, even on a file system that ignores letter case.

    Each byte other than a lower-case letter, a digit, `-`, `@` or an inner dot becomes `_` and two hexadecimal digits.
    """
    content = user.encode(errors="surrogatepass")
    folder = re.sub(rb"[^-a-z0-9@.]|\A\.|\.\Z", lambda match: b"_%02x" % match[0][0], content).decode()
    if 0 < len(folder) <= _LONGEST:
        return folder
    return f"{folder[: _LONGEST - 34]}__{hashlib.sha256(content).hexdigest()[:32]}"  # no escape has two underscores
