"""The API's handlers that rename, retire and delete a stream, and acknowledge an event."""

from typing import Annotated, Literal

import msgspec
from starlette.exceptions import HTTPException

from collector.store.acknowledgements import acknowledge_event
from collector.store.gateways import (
    IssuedCommand,
    create_command,
    delete_stream,
    enqueue_commands,
    read_inventory,
    set_stream_retired,
)
from collector.store.queries import Acknowledgement, read_streams
from collector.store.schema import streams
from collector.store.stream_changes import is_successor
from collector.views.settings import UNSUPPORTED_MESSAGE
from collector.web.context import RequestContext
from transport.protocol.messages import Command
from transport.protocol.schema import Name, Text
from transport.protocol.stream_settings import Label


class Retirement(msgspec.Struct, forbid_unknown_fields=True):
    retired: bool


class DeviceName(msgspec.Struct, forbid_unknown_fields=True):
    name: Label


class EventNote(msgspec.Struct, forbid_unknown_fields=True):
    event: Name
    note: Text | None = None
    author: Annotated[str, msgspec.Meta(max_length=80, pattern=r"^[^\x00]*\Z")] | None = None


class SuccessResponse(msgspec.Struct):
    done: Literal[True] = True


def send_commands(
    context: RequestContext, gateway_commands: list[tuple[str, Command]]
) -> list[IssuedCommand]:
    """Store and publish each (gateway, command). Raises HTTP 409 if a gateway does not support its own."""
    with context.store.begin_read() as connection:
        for gateway, command in gateway_commands:
            if not command.is_supported_by(read_inventory(connection, gateway)):
                raise HTTPException(409, f"{UNSUPPORTED_MESSAGE.capitalize()}.")
    issued = enqueue_commands(context.store, gateway_commands, context.now_s)
    context.subscriber.publish_commands({gateway for gateway, _ in gateway_commands})
    return issued


def rename_device(context: RequestContext, body: DeviceName) -> list[IssuedCommand]:
    """Rename a device, which keeps its learning and history. It absorbs a later stream of that name."""
    stream = context.read_stream()
    command = create_command(action="rename", device=stream.device, name=body.name)
    if body.name == stream.device:
        raise HTTPException(409, "The device has that name already.")
    with context.store.begin_read() as connection:
        for other in read_streams(
            connection, streams.c.gateway == stream.gateway, streams.c.device == body.name
        ):
            if not is_successor(connection, stream.id, other.id):
                raise HTTPException(
                    409, f"{body.name} is another device: it has readings from the same time."
                )
    return send_commands(context, [(stream.gateway, command)])


def retire_stream(context: RequestContext, body: Retirement) -> SuccessResponse:
    """Retire a stream, which keeps its history, raises no alerts and is nobody's peer, or restore it."""
    set_stream_retired(context.store, context.read_stream(), context.now_s if body.retired else None)
    return SuccessResponse()


def remove_stream(context: RequestContext) -> SuccessResponse:
    """Permanently delete a stream and all its data. A gateway that allows remote settings drops it too."""
    stream = context.read_stream()
    delete_stream(context.store, stream)
    with context.store.begin_read() as connection:
        inventory = read_inventory(connection, stream.gateway)
    if inventory and inventory.remote_settings:
        send_commands(context, [(stream.gateway, create_command(action="remove", device=stream.device))])
    return SuccessResponse()


def add_acknowledgement(context: RequestContext, body: EventNote) -> Acknowledgement:
    """Acknowledge an event, with an optional note that stays in its history. The event stays open."""
    acknowledgement = Acknowledgement(context.now_s, body.note, body.author)
    if not acknowledge_event(context.store, context.read_stream().id, body.event, acknowledgement):
        raise HTTPException(404, "The stream has no such event.")
    return acknowledgement
