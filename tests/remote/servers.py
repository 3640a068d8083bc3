"""Loopback servers that follow the documentation of HTTP downloads, USGS M2M and the STAC API."""

import io
import json
import threading
import zipfile
import zlib
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode

import shapely
from shapely.geometry import mapping, shape

TOKEN, SIGNATURE = "application-secret", "signature-secret"
L1T = "L1T Product in GeoTiff format"


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: dict


@dataclass
class Reply:
    body: bytes | dict = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut: int | None = None
    """The connection drops after this many bytes."""
    stall: Callable[[], object] | None = None
    """Called before it does, while the client waits for more."""


class Server:
    """`faults[path]` are used up first: each is a reply, or the number of bytes after which the true one is cut."""

    def __init__(self):
        self.requests, self.faults = [], defaultdict(deque)
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def to(self, path):
        return [request for request in self.requests if request.path == path]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, (path, _, query) = self.server.owner, self.path.partition("?")
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        request = Request(self.command, unquote(path), dict(parse_qsl(query)), dict(self.headers), body)
        server.requests.append(request)
        fault = server.faults[request.path].popleft() if server.faults[request.path] else None
        reply = fault if isinstance(fault, Reply) else server.answer(request)
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(content)} | reply.headers).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: fault if isinstance(fault, int) else reply.cut])
        if reply.stall:
            reply.stall()

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


class Host(Server):
    """Serves files, by range, to those who have the current signature."""

    def __init__(self):
        super().__init__()
        self.files, self.signature, self.ranges = {}, SIGNATURE, True

    def offer(self, path, content):
        self.files[path] = content
        return f"{self.url}{path}?sig={self.signature}"

    def answer(self, request):
        if request.query.get("sig") != self.signature:
            return Reply(status=403)
        if (content := self.files.get(request.path)) is None:
            return Reply(status=404)
        headers = {"ETag": f'"{zlib.crc32(content)}"'}
        if not (self.ranges and "Range" in request.headers):
            return Reply(content, headers=headers)
        first, last = request.headers["Range"].removeprefix("bytes=").split("-")
        first, last = int(first), int(last or len(content) - 1)
        if first >= len(content):
            return Reply(status=416, headers={"Content-Range": f"bytes */{len(content)}"})
        return Reply(
            content[first : last + 1], 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
        )


def square(lon, lat, half=0.05):
    return mapping(shapely.box(lon - half, lat - half, lon + half, lat + half))


def _within(geometry, west, south, east, north):
    """As servers do, takes a footprint across the antimeridian for a band around the world."""
    assert -180 <= west < east <= 180
    return shape(geometry).envelope.intersects(shapely.box(west, south, east, north))


def refusal(code, status=200, message="Refused", **headers):
    return Reply({"data": None, "errorCode": code, "errorMessage": message}, status, headers)


class Usgs(Server):
    def __init__(self, host):
        super().__init__()
        self.host, self.scenes, self.keys, self.orders = host, {}, [], {}
        self.cap, self.page, self.last_next, self.polls_needed = 50_000, 3, 1, {}

    def add(self, day="2010004", at=(20, 0), *, cloud=0, station="SGS", product=L1T, content=None, **more):
        """Returns the scene's id."""
        scene = more.pop("scene", f"EO1H{len(self.scenes):06}{day}110Kt")
        if content is None:
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
                archive.writestr(zipfile.ZipInfo("README.txt"), scene * 50)
            content = buffer.getvalue()
        self.scenes[f"{scene}_{station}_01"] = {
            "day": str(datetime.strptime(day, "%Y%j").date()),
            "product": product,
            "url": self.host.offer(f"/{scene}", content),
            "size": len(content),
            "cloudCover": cloud,
            "spatialCoverage": square(*at),
            "metadata": [],
        } | more
        return scene

    def answer(self, request):
        if request.path == "/login-token":
            if request.body != {"username": "user", "token": TOKEN}:
                return refusal("AUTH_INVALID", 500, f"Cannot verify {request.body['token']}")
            self.keys.append(f"key-secret-{len(self.requests)}")
            data = self.keys[-1]
        elif request.headers.get("X-Auth-Token") not in self.keys:
            return refusal("AUTH_KEY_INVALID", 401)
        else:
            data = getattr(self, request.path[1:].replace("-", "_"))(**request.body)
        return Reply({"requestId": 1, "version": "stable", "data": data, "errorCode": None, "errorMessage": ""})

    def logout(self):
        self.keys.clear()

    def scene_search(self, datasetName, sceneFilter, maxResults, startingNumber, metadataType):
        assert datasetName == "eo1_hyp_pub"
        days, clouds, box = (sceneFilter.get(f"{key}Filter") for key in ("acquisition", "cloudCover", "spatial"))
        bounds = box and [box[corner][axis] for corner in ("lowerLeft", "upperRight") for axis in box[corner]]
        hits = [
            {"entityId": entity} | {key: scene[key] for key in ("cloudCover", "spatialCoverage", "metadata")}
            for entity, scene in self.scenes.items()
            if days["start"] <= scene["day"] <= days["end"]
            and (not clouds or (scene["cloudCover"] or 0) <= clouds["max"])
            and (not box or _within(scene["spatialCoverage"], *bounds))
        ][: self.cap]
        results = hits[startingNumber - 1 :][: min(maxResults, self.page)]
        following = startingNumber + len(results)
        if following > len(hits):
            following = None if self.last_next is None else len(hits) + self.last_next
        return {"results": results, "totalHits": len(hits), "nextRecord": following}

    def download_options(self, datasetName, entityIds):
        return [
            {"id": name, "entityId": entity, "productName": name, "filesize": self.scenes[entity]["size"]}
            | {"available": name in (self.scenes[entity]["product"], "L1R Product in HDF Format")}
            for entity in entityIds
            for name in ("L1R Product in HDF Format", L1T, "L1Gst Product in GeoTiff format")
        ]

    def download_request(self, downloads, label):
        reply = {"availableDownloads": [], "preparingDownloads": [], "newRecords": [], "duplicateProducts": []}
        for wanted in downloads:
            assert wanted["productId"] == L1T
            entity = wanted["entityId"]
            number = list(self.scenes).index(entity)
            if self.scenes[entity].get("refused"):
                reply["failed"] = [wanted]
            elif entity in self.orders:
                reply["duplicateProducts"] = {str(number): self.orders[entity]}
            else:
                self.orders[entity] = label
                reply["newRecords"] = {str(number): label}
                preparing = self.polls_needed.get(entity[:22])
                url = f"{self.host.url}/not-yet" if preparing else self.scenes[entity]["url"]
                reply["preparingDownloads" if preparing else "availableDownloads"] = [
                    {"downloadId": number, "url": url}
                ]
        return reply

    def download_retrieve(self, label):
        reply = {"available": [{"downloadId": 999, "url": f"{self.host.url}/older"}], "requested": []}
        for number, (entity, scene) in enumerate(self.scenes.items()):
            if self.orders.get(entity) == label:
                left = self.polls_needed[entity[:22]] = self.polls_needed.get(entity[:22], 0) - 1
                url = f"{self.host.url}/not-yet" if left > 0 else scene["url"]
                reply["requested" if left > 0 else "available"].append({"downloadId": number, "url": url})
        return reply


class Catalogue(Server):
    """It ignores the cloud filter, gives short pages that overlap by one item, and ends with an empty page."""

    ROOT = "/api/stac/v1"

    def __init__(self, host):
        super().__init__()
        self.host, self.items, self.paging, self.root = host, [], "merge", self.url + self.ROOT

    def add(self, name, files, *, day="2022-04-13", cloud=1, geometry=None, sized=True, **properties):
        """`files` gives each asset's path, or its content."""
        assets = {}
        for key, file in files.items():
            file_name, content = (f"{key}.tif", file) if isinstance(file, bytes) else (file.name, file.read_bytes())
            assets[key] = {"href": self.host.offer(f"/{len(self.items)}/{file_name}", content)}
            assets[key] |= {"file:size": len(content)} if sized else {}
        properties |= {"datetime": f"{day}T23:49:00Z", "eo:cloud_cover": cloud}
        item = {"type": "Feature", "stac_version": "1.0.0", "id": name, "geometry": geometry or square(4.3, 45.1)}
        self.items.append(item | {"properties": properties, "assets": assets})
        return self.items[-1]

    def answer(self, request):
        search = f"{self.root}/search"
        if request.path.startswith("/api/sas/v1/token/"):
            return Reply({"msft:expiry": "2100-01-01T00:00:00Z", "token": f"sig={self.host.signature}"})
        if request.path == self.ROOT:
            methods = ["GET"] if self.paging == "GET" else ["GET", "POST"]
            links = [{"rel": "search", "href": search, "method": method} for method in methods]
            return Reply({"conformsTo": ["https://api.stacspec.org/v1.0.0/item-search#query"], "links": links})
        if request.path != f"{self.ROOT}/search":
            return Reply(status=404)
        asked = request.body or request.query
        assert asked["collections"]
        bbox = asked.get("bbox", [-180, -90, 180, 90])
        bbox = [float(edge) for edge in bbox.split(",")] if isinstance(bbox, str) else bbox
        first, last = map(
            datetime.fromisoformat, asked.get("datetime", "1970-01-01T00:00Z/2100-01-01T00:00Z").split("/")
        )
        hits = [
            item
            for item in self.items
            if _within(item["geometry"], *bbox)
            and first <= datetime.fromisoformat(item["properties"]["datetime"]) <= last
        ]
        start = int(asked.get("token", 0))
        page, token = hits[start : start + 3], {"token": start + 2}
        link = {
            "GET": {"href": f"{search}?{urlencode(asked | token)}"},
            "POST": {"href": search, "method": "POST", "body": asked | token},
            "merge": {"href": search, "method": "POST", "body": token, "merge": True},
        }[self.paging]
        return Reply(
            {"type": "FeatureCollection", "features": page, "links": [{"rel": "next", **link}] if page else []}
        )
