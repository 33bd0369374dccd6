"""Puts a MAC on each heartbeat, and drops those that are forged or replayed."""

import functools
import hmac
import itertools
import struct

from pydantic import TypeAdapter

from train_entry.membership.keys import PUBLIC_KEY_BYTES, KeyRing, derive_key
from train_entry.membership.messages import Beat
from train_entry.runs.groups import Member

_BEAT = TypeAdapter(Beat)
_HEADER = struct.Struct(f"!{PUBLIC_KEY_BYTES}sQ")
_MAC_BYTES = 32


class BeatSigner:
    """Turns heartbeats into datagrams, and back.

    A datagram holds the sender's public key, a counter, the heartbeat, and a MAC of those under the secret that the
    sender shares with the one receiver. Only that receiver accepts it, and only if no later one has come. Keys last
    as long as their members, so nothing from another run or an earlier start is accepted.
    """

    def __init__(self, keys: KeyRing) -> None:
        self._keys = keys
        self._counter = itertools.count(1)
        self._last_counts: dict[str, int] = {}
        self._mac_key = functools.cache(lambda peer: derive_key(keys.secret_with(peer), b"heartbeats"))

    def sign(self, beat: Beat, to: Member) -> bytes:
        """Returns the datagram for one receiver. Raises `ValueError` if that member has no key."""
        content = _HEADER.pack(bytes.fromhex(self._keys.public_key), next(self._counter)) + _BEAT.dump_json(beat)
        return content + self._mac(to.public_key, content)

    def verify(self, datagram: bytes) -> Beat | None:
        """Returns the heartbeat, or None for a datagram that is rejected. It checks the MAC before it parses."""
        content, mac = datagram[:-_MAC_BYTES], datagram[-_MAC_BYTES:]
        try:
            raw_key, count = _HEADER.unpack_from(content)
            sender = raw_key.hex()
            is_genuine = self._keys.is_trusted(sender) and hmac.compare_digest(mac, self._mac(sender, content))
            if not is_genuine or count <= self._last_counts.get(sender, 0):
                return None
            self._last_counts[sender] = count
            beat = _BEAT.validate_json(content[_HEADER.size :])
        except (struct.error, ValueError):
            return None
        return beat if beat.sender.public_key == sender else None

    def _mac(self, peer: str, content: bytes) -> bytes:
        return hmac.digest(self._mac_key(peer), content, "sha256")
