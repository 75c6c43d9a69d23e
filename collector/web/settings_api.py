"""The API's handlers for the settings of streams and groups."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from collector.store.settings import Scope, SettingsTables, update_settings
from collector.views.settings import SettingsDetail, SettingsTable, build_settings_view, list_settings_tables
from collector.web.context import RequestContext
from transport.errors import UserError
from transport.protocol.report import Severity
from transport.protocol.stream_settings import Limit, RemoteSettings, Sensitivity, list_limits


class SettingsEdit(msgspec.Struct, forbid_unknown_fields=True):
    """One change to a table of settings. A value of null removes the setting."""

    action: Literal["set_limit", "remove_limit", "inherit_limits", "set_unit", "set_group", "set_sensitivity"]
    channel: str | None = None
    min: float | None = None
    max: float | None = None
    lasting: str | float | None = msgspec.field(default=None, name="for")
    severity: Severity = "alarm"
    mode: str | int | None = msgspec.field(default=None, name="while")
    unit: str | None = None
    group: str | None = None
    sensitivity: Sensitivity | None = None

    def __post_init__(self) -> None:
        if self.action not in ("set_group", "set_sensitivity") and not self.channel:
            raise ValueError(f"{self.action} needs a channel")

    def apply_to(self, table: RemoteSettings, inherited: RemoteSettings) -> RemoteSettings:
        """Return `table` with this edit. Raises ValueError if the result is invalid."""
        channel, limits, units = self.channel or "", dict(table.limits), dict(table.units)
        match self.action:
            case "set_group":
                return replace(table, group=self.group)
            case "set_sensitivity":
                return replace(table, sensitivity=self.sensitivity)
            case "set_unit":
                units.pop(channel, None)
                units |= {channel: self.unit} if self.unit else {}
            case "inherit_limits":
                limits.pop(channel, None)
            case _:
                # A stream's limits on a channel replace its group's, so the others are copied.
                edited = self._edit_limits(list_limits((inherited.limits | limits).get(channel, ())))
                limits[channel] = edited[0] if len(edited) == 1 else edited
                if not edited and channel not in inherited.limits:
                    del limits[channel]
        return replace(table, limits=limits, units=units)

    def _edit_limits(self, limits: tuple[Limit, ...]) -> tuple[Limit, ...]:
        """A new limit replaces one that bounds the same sides, with the same severity and mode."""
        limit = Limit(
            min=self.min, max=self.max, lasting=self.lasting or 0, severity=self.severity, mode=self.mode
        )
        if self.action == "remove_limit":
            return tuple(each for each in limits if each != limit)
        by_kind = {
            (each.min is None, each.max is None, each.severity, each.mode): each for each in (*limits, limit)
        }
        return tuple(by_kind.values())


def list_settings(context: RequestContext) -> list[SettingsTable]:
    """Return every table of settings, and whether each of its streams has it pending, applied or refused."""
    with context.store.begin_read() as connection:
        return list(list_settings_tables(connection).values())


def get_settings(context: RequestContext) -> SettingsDetail:
    """Return the settings, and whether each stream has them pending, applied or refused."""
    scope = _read_scope(context)
    with context.store.begin_read() as connection:
        return build_settings_view(connection, scope)


def replace_settings(context: RequestContext, body: RemoteSettings) -> SettingsDetail:
    """Replace the settings. They wait for an offline gateway. An empty object removes them."""
    scope = _read_scope(context)
    update_settings(context.store, lambda _: {scope: body}, context.now_s, _get_group_names(context))
    context.subscriber.deliver_settings()
    return get_settings(context)


def edit_settings(context: RequestContext, body: SettingsEdit) -> SettingsDetail:
    """Change one limit, one unit, the group or the sensitivity."""
    scope, inherited = _read_scope(context), get_settings(context).inherited

    def compute_changes(tables: SettingsTables) -> SettingsTables:
        try:
            edited = body.apply_to(tables.get(scope, RemoteSettings()), inherited)
            return {scope: RemoteSettings.from_table(edited.to_table())}
        except ValueError as error:
            raise UserError(str(error)) from error

    update_settings(context.store, compute_changes, context.now_s, _get_group_names(context))
    context.subscriber.deliver_settings()
    return get_settings(context)


def _get_group_names(context: RequestContext) -> list[str]:
    """Return the name or id in the path of a group's request, and nothing for a stream's."""
    return [value for key, value in context.request.path_params.items() if key == "group"]


def _read_scope(context: RequestContext) -> Scope:
    for name in _get_group_names(context):
        return Scope.for_group(name)
    stream = context.read_stream()
    return Scope.for_stream(stream.gateway, stream.device)
