"""The connections to a server: direct, or through the proxy that the environment names."""

from __future__ import annotations

import ipaddress
import urllib.request
from urllib.parse import unquote, urlsplit

import urllib3

from inferdiff.core.errors import UsageError

_CONNECTIONS = 32


def pool_for(root: str) -> urllib3.PoolManager:
    """The pool for a server's address. A server on this machine is never reached through a proxy."""
    address = urlsplit(root)
    proxies = urllib.request.getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    if not proxy or _is_loopback(address.hostname or "") or urllib.request.proxy_bypass(address.netloc):
        return urllib3.PoolManager(maxsize=_CONNECTIONS)
    try:
        url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=unquote(url.auth)) if url.auth else None
        return urllib3.ProxyManager(url._replace(auth=None).url, proxy_headers=login, maxsize=_CONNECTIONS)
    except ValueError:
        raise UsageError("The proxy in the environment is no HTTP proxy. NO_PROXY can exempt the server.") from None


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address
