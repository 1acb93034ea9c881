"""The names under which a server may be reached."""

import ipaddress
import socket
import urllib.parse
from collections.abc import Sequence

from undeterred.errors import UndeterredError
from undeterred.system.home import web_address

_EVERY_INTERFACE = ("0.0.0.0", "::", "")


class Address:
    """A server's names. `public_url` is where a reverse proxy shows it, with any path prefix."""

    def __init__(
        self, host: str = "127.0.0.1", public_url: str | None = None, also: Sequence[str] = ()
    ) -> None:
        public = web_address(public_url) if public_url else urllib.parse.urlsplit("")
        if public is None:
            raise UndeterredError(
                f"The public URL must look like https://lab.example/undeterred, not {public_url}."
            )
        self.prefix = public.path.rstrip("/")
        self.is_https = public.scheme == "https"
        self._host = host
        self._public_origin = f"{public.scheme}://{public.netloc}".lower() if public_url else None
        names = ("localhost", socket.gethostname(), host, public.hostname, *also)
        self._names = {name.lower() for name in names if name}

    def url(self, port: int) -> str:
        if self._public_origin:
            return self._public_origin + self.prefix
        host = socket.gethostname() if self._host in _EVERY_INTERFACE else self._host
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def answers_to(self, host_header: str) -> bool:
        """Another site can point a name of its own at this server, but never an IP address."""
        try:
            name = urllib.parse.urlsplit(f"//{host_header}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def is_own_origin(self, origin: str, host_header: str) -> bool:
        """The port counts too: on a shared machine, the next one may be someone else's."""
        own = (f"http://{host_header}", f"https://{host_header}", self._public_origin)
        return origin.lower() in [one and one.lower() for one in own]
