"""Decides who may use the server."""

import ipaddress
import secrets
from typing import NamedTuple

from fastapi import Request

from mdlm.serving.limits import Refusal


class Access(NamedTuple):
    key: str = ""
    # A web page elsewhere could reach loopback through a name of its own (DNS rebinding).
    local_only: bool = True

    async def check(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        right = secrets.compare_digest(given.strip().encode("latin-1"), self.key.encode())
        if self.key and not (scheme.lower() == "bearer" and right):
            fix = "send the server's MDLM_API_KEY as `Authorization: Bearer KEY`"
            raise Refusal(401, f"the API key is missing or wrong; {fix}", code="invalid_api_key")
        if self.local_only and not _is_local(request):
            fix = "use 127.0.0.1, or start the server with MDLM_API_KEY or --allow_no_key"
            raise Refusal(403, f"the Host header does not name this machine; {fix}")


def _is_local(request: Request) -> bool:
    try:
        name = request.url.hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
