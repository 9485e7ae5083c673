"""Where to connect and as whom, by the SDK's own rules."""

from dataclasses import dataclass, field

from modal.config import config

from sandlease.errors import CredentialsRejected
from sandlease.providers.modal.options import CREDENTIALS_FIX


@dataclass(frozen=True)
class Login:
    token_id: str = field(repr=False)
    token_secret: str = field(repr=False)
    server: str
    environment: str | None

    @property
    def place(self) -> str:
        return f"{self.server} {self.environment or ''}"


def find_login(token_id: str | None, token_secret: str | None) -> Login:
    token_id = (token_id or config["token_id"] or "").strip()
    token_secret = (token_secret or config["token_secret"] or "").strip()
    if not (token_id and token_secret):
        raise CredentialsRejected(f"there is no token for Modal. {CREDENTIALS_FIX}")
    return Login(token_id, token_secret, config["server_url"], config["environment"])
