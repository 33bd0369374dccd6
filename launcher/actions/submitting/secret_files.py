"""Recognises the files that hold credentials, by their names and by their content."""

import re
from pathlib import Path

from pathspec import GitIgnoreSpec

_SEARCHED_BYTES = 1 << 20
_NAMES = GitIgnoreSpec.from_lines(
    [
        *(".env", ".env.*", "*.env", ".envrc", ".*_history"),
        *(".netrc", "_netrc", ".git-credentials", ".pypirc", ".npmrc", ".pgpass", ".my.cnf", ".htpasswd"),
        *(".aws/", ".azure/", "**/.config/gcloud/", ".boto", ".s3cfg", "rclone.conf", "*.tfstate", "*.tfstate.backup"),
        *(".kube/", "kubeconfig", "*.kubeconfig", "**/.docker/config.json", ".dockercfg", ".vault-token"),
        *("**/*huggingface/token", "stored_tokens", "kaggle.json", "**/.config/gh/", "client_secret*.json"),
        *(f"{stem}.{suffix}" for stem in ("secrets", "credentials") for suffix in ("json", "toml", "yaml", "yml")),
        *(".ssh/", ".gnupg/", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.ppk", "*.p12", "*.pfx", "*.jks"),
    ]
)
_CONTENT = re.compile(
    # A private key, as in a PEM file or in the JSON of a service account. Code that only names the header is none.
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----[^\"']{0,200}?[A-Za-z0-9+/]{40}"
    rb"|client-key-data\W{1,5}[A-Za-z0-9+/]{40}"
    rb"|aws_secret_access_key *= *[A-Za-z0-9+/]{40}"
)


def holds_secrets(path: Path, root: Path) -> bool:
    """Returns whether the file or folder at `path`, which lies in `root`, is one in which credentials are kept."""
    if _NAMES.match_file(path.relative_to(root).as_posix().lower() + ("/" if path.is_dir() else "")):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _CONTENT.search(file.read(_SEARCHED_BYTES)) is not None
