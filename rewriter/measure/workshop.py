"""The process that builds an engine to keep, and runs it if there is a GPU; `makers.py` is the other side."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from rewriter.errors import MeasureError
from rewriter.graph.tensors import Array
from rewriter.measure.channel import Channel, explained, logged_errors, serve
from rewriter.measure.cuda import Cuda
from rewriter.measure.engine import Engine
from rewriter.measure.orders import Delivery, Order
from rewriter.measure.process import LOG

if TYPE_CHECKING:
    from rewriter.measure.builder import Builder


def _outputs(builder: Builder, cuda: Cuda, serialized: Any, order: Order) -> list[dict[str, Array]]:
    engine, found = Engine(builder, cuda, serialized), []
    for shapes, feed in zip(order.shapes, order.feeds, strict=True):
        engine.feed(shapes, feed, {})
        engine.bind()
        found.append(engine.results())
    engine.close()
    return found


def _deliver(channel: Channel, builder: Builder, cuda: Cuda | None, order: Order) -> Delivery:
    start = os.path.getsize(LOG)
    try:
        builder.load_plugins(order.plugins)
        with explained():
            serialized = builder.compile(
                order.model, order.recipe, order.shapes, [{}] if order.is_made_up else order.feeds
            )
    except MeasureError as error:
        return Delivery(str(error), "\n".join(logged_errors(start)))
    order.engine.write_bytes(serialized)
    if cuda is None or not order.runs:
        return Delivery(not_run="" if cuda else "there is no GPU")
    channel.send("built")
    with explained():  # a failure may have cost the GPU's context, so it ends the process
        return Delivery(outputs=_outputs(builder, cuda, serialized, order))


def main(channel: Channel) -> None:
    engine, cuda = sys.argv[1], None
    try:
        cuda = Cuda()
    except MeasureError:
        if engine != "tensorrt-rtx":  # only that one builds without a GPU
            raise
    from rewriter.measure.builder import Builder

    with explained():
        builder = Builder(engine, cuda.name() if cuda else None)
    channel.send("ready", (builder.version, cuda.name() if cuda else ""))
    while True:
        channel.send("done", _deliver(channel, builder, cuda, channel.receive()[1]))


if __name__ == "__main__":
    serve(main)
