"""The URLs of assets that a plain request cannot fetch. They are kept in memory only."""

import threading
from urllib.parse import urljoin, urlsplit

from landgauge.errors import LandgaugeError
from landgauge.remote.web import RemoteError, Web, credential, expecting, host_of, require_success

_PLANETARY_STAC, _PLANETARY_TOKENS = "/api/stac/v1", "/api/sas/v1/token"
_AZURE_STORAGE = ".blob.core.windows.net"
_EARTHDATA_GATEWAY = "https://data.lpdaac.earthdatacloud.nasa.gov/"
_EARTHDATA_LOGIN = "urs.earthdata.nasa.gov"
_NEW_TOKEN = f"Generate a token at https://{_EARTHDATA_LOGIN}, and set EARTHDATA_TOKEN to it."


class Signer:
    def __init__(self, web: Web, catalogue: str) -> None:
        self._web, self._catalogue = web, catalogue
        self._tokens: dict[str, str] = {}
        self._lock = threading.Lock()

    def address(self, href: str, refused: bool) -> str:
        if not is_web(href):
            raise RemoteError("Its files are not offered over HTTP (s3:// needs an AWS account). Use another --url.")
        if href.startswith(_EARTHDATA_GATEWAY):
            return self._from_earthdata(href)
        if self._catalogue.endswith(_PLANETARY_STAC) and host_of(href).endswith(_AZURE_STORAGE):
            return self._from_planetary_computer(href.partition("?")[0], refused)
        return href

    def _from_planetary_computer(self, href: str, refused: bool) -> str:
        """Its tokens are rate-limited, and one serves a whole container."""
        account, container = host_of(href).partition(".")[0], urlsplit(href).path.lstrip("/").partition("/")[0]
        url = f"{self._catalogue.removesuffix(_PLANETARY_STAC)}{_PLANETARY_TOKENS}/{account}/{container}"
        with self._lock, expecting("the Planetary Computer", url):
            if refused or url not in self._tokens:
                self._tokens[url] = self._web.json("GET", url)["token"]
            return f"{href}?{self._tokens[url]}"

    def _from_earthdata(self, href: str) -> str:
        """NASA's gateway trades the token for a redirect to a signed URL, and is the only host that sees it."""
        headers = {"Authorization": f"Bearer {credential('EARTHDATA_TOKEN', _NEW_TOKEN)}"}
        with self._web.open("GET", href, follow=False, headers=headers) as reply:
            signed = urljoin(href, reply.headers.get("Location", ""))
        if reply.status_code == 401 or host_of(signed) == _EARTHDATA_LOGIN:
            raise LandgaugeError(f"Earthdata refused EARTHDATA_TOKEN, which may have expired. {_NEW_TOKEN}")
        if not reply.has_redirect_location:
            require_success(reply, "Check that your Earthdata account may read this collection.")
        return signed


def is_web(href: str) -> bool:
    return href.startswith(("https://", "http://"))
