"""From M2M products to their URLs, some of which USGS must first prepare."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from landgauge.remote.m2m import Session
from landgauge.remote.web import RemoteError

_LABEL = "landgauge"  # the same in every run, because a product asked for twice keeps its first label
_OPEN_ORDERS = 40
_POLL_S, _MOST_POLLS = 30, 120


class Product(NamedTuple):
    scene: str
    entity_id: str
    product_id: str
    size: int


@dataclass
class _Order:
    product: Product
    outcome: str | RemoteError | None = None
    labels: dict[str, str] = field(default_factory=dict)
    """By download id."""
    polls: int = 0


def order(session: Session, products: Iterable[Product]) -> Iterator[list[tuple[Product, str | RemoteError]]]:
    """Batches of products, each with its URL or why it has none. Those in preparation do not hold up the rest."""
    waiting = deque(products)
    orders: list[_Order] = []
    while waiting or orders:
        while waiting and len(orders) < _OPEN_ORDERS:
            orders.append(_place(session, waiting.popleft()))
        _poll(session, [each for each in orders if not each.outcome])
        if settled := [(each.product, each.outcome) for each in orders if each.outcome]:
            orders = [each for each in orders if not each.outcome]
            yield settled
            continue
        session.web.pause(_POLL_S)
        for each in orders:
            each.polls += 1


def _place(session: Session, product: Product) -> _Order:
    """One product to a request, because the reply need not say which scene a download belongs to."""
    wanted = {"entityId": product.entity_id, "productId": product.product_id}
    try:
        reply = session.call("download-request", downloads=[wanted], label=_LABEL)
    except RemoteError as error:
        return _Order(product, error)
    if ready := reply.get("availableDownloads"):
        return _Order(product, str(ready[0]["url"]))
    labels = {str(entry["downloadId"]): _LABEL for entry in reply.get("preparingDownloads") or ()}
    labels |= _labels(reply.get("newRecords")) | _labels(reply.get("duplicateProducts"))
    if reply.get("failed") or not labels:
        return _Order(product, RemoteError("USGS turned down the order. Try later, or look it up in EarthExplorer."))
    return _Order(product, labels=labels)


def _labels(records: Any) -> dict[str, str]:
    """An object of labels by download id, or a list of ids."""
    if isinstance(records, dict):
        return {download: label if isinstance(label, str) else _LABEL for download, label in records.items()}
    return dict.fromkeys(map(str, records or ()), _LABEL)


def _poll(session: Session, orders: list[_Order]) -> None:
    urls = {
        str(entry["downloadId"]): entry.get("url")
        for label in sorted({label for each in orders for label in (_LABEL, *each.labels.values())})
        for entry in session.call("download-retrieve", label=label).get("available") or ()
    }
    for each in orders:
        each.outcome = next(filter(None, map(urls.get, each.labels)), None)
        if not each.outcome and each.polls >= _MOST_POLLS:
            each.outcome = RemoteError("USGS is still preparing it after an hour. Run the command again later.")
