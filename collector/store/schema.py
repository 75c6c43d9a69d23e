"""The current table definitions. Any change needs a new Alembic script in `migrations/versions`."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    false,
)

metadata = MetaData()

# SQLite auto-increments a primary key only if its declared type is INTEGER.
_Key = BigInteger().with_variant(Integer, "sqlite")

# One row: the store's random id, which names the MQTT shared subscription of its collectors.
identity = Table("identity", metadata, Column("id", Text, primary_key=True))

# A transaction that writes a gateway's data locks its row in this table first.
gateways = Table(
    "gateways",
    metadata,
    Column("name", Text, primary_key=True),
    # Null if it has never sent a status, as with a replayed log.
    Column("online", Boolean),
    Column("stopped", Boolean, nullable=False, default=False),
    Column("status_s", Double),
    # Whether its last alert reported an outage.
    Column("told_offline", Boolean, nullable=False, default=False),
    Column("problems", JSON, nullable=False, default={}),
    # When its last report was received.
    Column("heard_s", Double),
    # The estimated report interval. It starts high, because an agent's first intervals are always short.
    Column("pace_s", Double, nullable=False, default=8 * 3600.0),
    Column("clock_uncertain", Boolean, nullable=False, default=False),
    Column("clock_ahead_s", Double, nullable=False, default=0.0),
    Column("counters", JSON, nullable=False, default={}),
    Column("month", Text, nullable=False, default=""),
    Column("month_bytes", BigInteger, nullable=False, default=0),
    Column("retired_s", Double),
    # The run and the `Inventory` of its latest status, and when that inventory was first received.
    Column("run", Text),
    Column("inventory", JSON),
    Column("inventory_s", Double),
)

runs = Table(
    "runs",
    metadata,
    Column("gateway", Text, primary_key=True),
    Column("run", Text, primary_key=True),
    Column("receipts", LargeBinary, nullable=False),
    Column("uncounted", BigInteger, nullable=False),
)

# The receipts that are detached from the row in `runs`, for a run with many streams.
stream_receipts = Table(
    "stream_receipts",
    metadata,
    Column("gateway", Text, primary_key=True),
    Column("run", Text, primary_key=True),
    Column("device", Text, primary_key=True),
    Column("receipts", LargeBinary, nullable=False),
)

streams = Table(
    "streams",
    metadata,
    Column("id", _Key, primary_key=True),
    Column("gateway", Text, nullable=False),
    Column("device", Text),
    Column("group_id", Text, nullable=False, index=True),
    Column("profile", LargeBinary, nullable=False),
    Column("newest_s", Double, nullable=False),
    Column("reports_since_roll_up", Integer, nullable=False),
    # The reference time of the last deletion of expired intervals.
    Column("pruned_s", Double, nullable=False),
    Index("ix_streams_gateway_device", "gateway", "device"),
    # A hash of its configured group or its channels. It equals `group_id` until the stream gains a channel.
    Column("signature", Text, nullable=False, server_default="", index=True),
    # A copy from `profile`, so that a large fleet's page need not decode every profile.
    Column("is_learning", Boolean, nullable=False, server_default=false()),
    Column("retired_s", Double),
    # Otherwise SQLite reuses a deleted stream's id, and an old link or script would reach another machine.
    sqlite_autoincrement=True,
)

intervals = Table(
    "intervals",
    metadata,
    Column("id", _Key, primary_key=True),
    Column("stream_id", BigInteger, nullable=False),
    Column("level", SmallInteger, nullable=False),
    # The midpoint of the report's interval at level 0, and of the roll-up bucket at higher levels.
    Column("at_s", Double, nullable=False),
    # Whether this interval has been summed into the next level.
    Column("rolled", Boolean, nullable=False),
    Column("start_s", Double, nullable=False),
    Column("end_s", Double, nullable=False),
    Column("readings", BigInteger, nullable=False),
    Column("reports", BigInteger, nullable=False),
    Column("report_bytes", BigInteger, nullable=False),
    Column("mode_readings", LargeBinary, nullable=False),
    Column("summary", LargeBinary, nullable=False),
    Index("ix_intervals_place", "stream_id", "level", "rolled", "at_s"),
)

events = Table(
    "events",
    metadata,
    Column("stream_id", BigInteger, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("raised_s", Double, nullable=False),
    Column("cleared_s", Double, index=True),
    Column("muted", Boolean, nullable=False, default=False),
    # When an operator accepted it as normal.
    Column("accepted_s", Double, index=True),
    # When the last change was received. Null once the alert dispatcher has consumed it.
    Column("news_s", Double, index=True),
    Column("event", LargeBinary, nullable=False),
    # The severities of its alerts so far, separated by spaces.
    Column("alerted_severities", Text),
    # A list of `Acknowledgement`, oldest first.
    Column("acknowledgements", JSON),
)

quarantine = Table(
    "set_aside",
    metadata,
    Column("id", _Key, primary_key=True),
    Column("gateway", Text, nullable=False, index=True),
    Column("received_s", Double, nullable=False),
    Column("reason", Text, nullable=False),
    Column("payload", LargeBinary, nullable=False),
)

group_modes = Table(
    "group_modes",
    metadata,
    Column("group_id", Text, primary_key=True),
    Column("modes", LargeBinary, nullable=False),
)

# The analysis of one cohort in one time range. It is derived data, so any row can be deleted.
analyses = Table(
    "analyses",
    metadata,
    Column("range_key", Text, primary_key=True),
    Column("group_id", Text, primary_key=True),
    Column("cohort", Integer, primary_key=True),
    # The digests of the `Cohort` that was analyzed. Both are empty until the first result is stored.
    Column("structure", Text, nullable=False),
    Column("version", Text, nullable=False),
    Column("analyzed_s", Double, nullable=False),
    Column("cost_s", Double, nullable=False),
    Column("result", LargeBinary, nullable=False),
)

group_mode_names = Table(
    "group_mode_names",
    metadata,
    Column("group_id", Text, primary_key=True),
    Column("mode_id", BigInteger, primary_key=True),
    Column("named_s", Double, nullable=False),
    Column("mode", LargeBinary, nullable=False),
)

commands = Table(
    "commands",
    metadata,
    Column("id", Text, primary_key=True),
    Column("gateway", Text, nullable=False, index=True),
    Column("issued_s", Double, nullable=False),
    Column("answered_s", Double),
    Column("refusal", Text),
    Column("command", LargeBinary, nullable=False),
)

# The `RemoteSettings` of a stream or a group. The key is a `Scope`.
settings = Table(
    "settings",
    metadata,
    Column("gateway", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("settings", JSON, nullable=False),
    Column("updated_s", Double, nullable=False),
    # The name from which a group's id was computed, if a user gave it.
    Column("group_name", Text),
)

# The latest `configure` command of each stream.
settings_deliveries = Table(
    "settings_deliveries",
    metadata,
    Column("stream_id", BigInteger, primary_key=True, autoincrement=False),
    Column("command_id", Text, nullable=False),
    # The gateway's run when it was issued.
    Column("run", Text),
    # Null if the stream's settings and its group's cannot be combined.
    Column("settings", JSON),
    # The stream's group without a remote `group`, and the last one that it was given.
    Column("home_group_id", Text, nullable=False),
    Column("assigned_group_id", Text),
    Column("issued_s", Double, nullable=False),
    Column("answered_s", Double),
    Column("refusal", Text),
)

# Reports from before a rename can arrive after it, under the former name.
former_names = Table(
    "former_names",
    metadata,
    Column("gateway", Text, nullable=False, index=True),
    Column("device", Text),
    Column("stream_id", BigInteger, nullable=False),
    Column("renamed_s", Double, nullable=False),
)

alerts = Table(
    "alerts",
    metadata,
    Column("id", _Key, primary_key=True),
    Column("destination", Text, nullable=False),
    Column("created_s", Double, nullable=False),
    Column("due_s", Double, nullable=False),
    Column("payload", LargeBinary, nullable=False),
    # Why the last delivery attempt failed.
    Column("error", Text),
)

# The open alerts of retired and deleted gateways, until the alert dispatcher has cleared them.
withdrawn_alerts = Table(
    "withdrawn_alerts",
    metadata,
    Column("id", _Key, primary_key=True),
    Column("gateway", Text, nullable=False),
    Column("device", Text),
    # Null for the alert of the gateway's outage.
    Column("event", LargeBinary),
    Column("reason", Text, nullable=False),
)

# One row, with the fields of `BrokerStatus`.
broker_status = Table(
    "broker_status",
    metadata,
    Column("lost_s", Double),
    Column("restored_s", Double),
    Column("is_outage_alerted", Boolean, nullable=False),
)
