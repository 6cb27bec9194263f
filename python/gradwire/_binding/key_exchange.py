"""Passes a job's token through a channel that others can read."""

import secrets

from gradwire._binding import abi

TOKEN_BYTES = 32


class KeyPair:
    """Serves one token. Two tokens under one pair of these would give each other away."""

    def __init__(self) -> None:
        self._private = secrets.token_hex(TOKEN_BYTES)
        self.public = abi.library().gw_key_exchange(self._private, None)

    def mask(self, token: str, peer_public: str) -> str:
        """Hides a hexadecimal token from all but the peer, who gets it back by the same call."""
        shared = abi.library().gw_key_exchange(self._private, peer_public)
        return (int(token, 16) ^ int(shared, 16)).to_bytes(TOKEN_BYTES, "big").hex()
