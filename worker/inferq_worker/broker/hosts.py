"""Which URLs may get webhooks."""

import re
from urllib.parse import urlsplit


def objection_to(url: str, hosts: str) -> str | None:
    """`hosts` lists, with commas, `host` for any port of it or `host:port`."""
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        return "must be an http or https URL"
    plain = re.fullmatch(r"[!-~]+", url) and "@" not in parts.netloc
    if parts.scheme not in ("http", "https") or not parts.hostname or not plain:
        return "must be an http or https URL in ASCII, with no user or password"
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    if {host, f"{host}:{port}"}.isdisjoint(name.strip() for name in hosts.lower().split(",")):
        return f"the host {host}:{port} is not among this queue's --webhook-hosts"
    return None
