"""The secrets that a job's members share, none of which is ever stored or sent.

Each member makes a random X25519 key pair, and stores the public key in the run folder. Any two members then compute
the same secret, each from its own private key and the other's public key. So the right to write the run folder is the
right to take part in the job, and reading the folder or the job's manifest gives none.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from train_entry.errors import PodtrainError

PUBLIC_KEY_BYTES = 32
_LISTING_SECONDS = 0.5


class KeyRing:
    """One member's private key, and the public keys that it trusts. Public keys are in hex. Any thread may use it."""

    def __init__(self, list_stored: Callable[[], Iterable[str]]) -> None:
        """`list_stored` returns the public keys that the run folder holds."""
        self._private_key = X25519PrivateKey.generate()
        self.public_key = self._private_key.public_key().public_bytes_raw().hex()
        self._list_stored = list_stored
        self._trusted = {self.public_key}
        self._wants_listing, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._list_when_wanted, name="podtrain-keys", daemon=True).start()

    def trust(self, public_keys: Iterable[str]) -> None:
        """Trusts keys that came from the run folder, or from a member that is trusted."""
        self._trusted.update(public_keys)

    def is_trusted(self, public_key: str) -> bool:
        """Returns whether the key is known to be a member's. If not, the run folder is soon listed for new keys."""
        if public_key not in self._trusted:
            self._wants_listing.set()
            return False
        return True

    def secret_with(self, public_key: str) -> bytes:
        """Returns the secret that only this member and the key's owner know. Raises `ValueError` if it is no key."""
        shared = self._private_key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public_key)))
        return derive_key(shared, "".join(sorted((self.public_key, public_key))).encode())

    def close(self) -> None:
        self._closed.set()
        self._wants_listing.set()

    def _list_when_wanted(self) -> None:
        """Lists the stored keys at most twice a second, so that a stranger's datagrams cannot overload the store."""
        while not self._closed.is_set():
            self._wants_listing.wait()
            self._wants_listing.clear()
            if not self._closed.is_set():
                with contextlib.suppress(PodtrainError):  # the agreement's own requests report a failed store
                    self.trust(self._list_stored())
            self._closed.wait(_LISTING_SECONDS)


def derive_key(secret: bytes, purpose: bytes) -> bytes:
    """Returns a key of 32 bytes that serves one purpose, and tells nothing of the secret or its other keys."""
    return HKDF(SHA256(), 32, salt=None, info=purpose).derive(secret)
