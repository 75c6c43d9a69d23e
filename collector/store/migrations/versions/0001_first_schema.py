"""The first schema."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "alerts",
        sa.Column("id", _KEY, nullable=False),
        sa.Column("destination", sa.Text(), nullable=False),
        sa.Column("created_s", sa.Double(), nullable=False),
        sa.Column("due_s", sa.Double(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "commands",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("gateway", sa.Text(), nullable=False),
        sa.Column("issued_s", sa.Double(), nullable=False),
        sa.Column("answered_s", sa.Double(), nullable=True),
        sa.Column("refusal", sa.Text(), nullable=True),
        sa.Column("command", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_commands_gateway", "commands", ["gateway"])
    op.create_table(
        "events",
        sa.Column("stream_id", sa.BigInteger(), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("raised_s", sa.Double(), nullable=False),
        sa.Column("cleared_s", sa.Double(), nullable=True),
        sa.Column("muted", sa.Boolean(), nullable=False),
        sa.Column("news_s", sa.Double(), nullable=True),
        sa.Column("event", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("stream_id", "id"),
    )
    op.create_index("ix_events_cleared_s", "events", ["cleared_s"])
    op.create_index("ix_events_news_s", "events", ["news_s"])
    op.create_table(
        "gateways",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("online", sa.Boolean(), nullable=True),
        sa.Column("stopped", sa.Boolean(), nullable=False),
        sa.Column("status_s", sa.Double(), nullable=True),
        sa.Column("told_offline", sa.Boolean(), nullable=False),
        sa.Column("problems", sa.JSON(), nullable=False),
        sa.Column("heard_s", sa.Double(), nullable=True),
        sa.Column("pace_s", sa.Double(), nullable=False),
        sa.Column("clock_uncertain", sa.Boolean(), nullable=False),
        sa.Column("clock_ahead_s", sa.Double(), nullable=False),
        sa.Column("counters", sa.JSON(), nullable=False),
        sa.Column("month", sa.Text(), nullable=False),
        sa.Column("month_bytes", sa.BigInteger(), nullable=False),
        sa.Column("retired_s", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "group_modes",
        sa.Column("group_id", sa.Text(), nullable=False),
        sa.Column("modes", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("group_id"),
    )
    identity = op.create_table(
        "identity", sa.Column("id", sa.Text(), nullable=False), sa.PrimaryKeyConstraint("id")
    )
    op.create_table(
        "intervals",
        sa.Column("id", _KEY, nullable=False),
        sa.Column("stream_id", sa.BigInteger(), nullable=False),
        sa.Column("level", sa.SmallInteger(), nullable=False),
        sa.Column("at_s", sa.Double(), nullable=False),
        sa.Column("rolled", sa.Boolean(), nullable=False),
        sa.Column("start_s", sa.Double(), nullable=False),
        sa.Column("end_s", sa.Double(), nullable=False),
        sa.Column("readings", sa.BigInteger(), nullable=False),
        sa.Column("reports", sa.BigInteger(), nullable=False),
        sa.Column("report_bytes", sa.BigInteger(), nullable=False),
        sa.Column("mode_readings", sa.LargeBinary(), nullable=False),
        sa.Column("summary", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_intervals_place", "intervals", ["stream_id", "level", "rolled", "at_s"])
    op.create_table(
        "runs",
        sa.Column("gateway", sa.Text(), nullable=False),
        sa.Column("run", sa.Text(), nullable=False),
        sa.Column("receipts", sa.LargeBinary(), nullable=False),
        sa.Column("uncounted", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("gateway", "run"),
    )
    op.create_table(
        "set_aside",
        sa.Column("id", _KEY, nullable=False),
        sa.Column("gateway", sa.Text(), nullable=False),
        sa.Column("received_s", sa.Double(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("payload", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_set_aside_gateway", "set_aside", ["gateway"])
    op.create_table(
        "streams",
        sa.Column("id", _KEY, nullable=False),
        sa.Column("gateway", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=True),
        sa.Column("group_id", sa.Text(), nullable=False),
        sa.Column("profile", sa.LargeBinary(), nullable=False),
        sa.Column("newest_s", sa.Double(), nullable=False),
        sa.Column("reports_since_roll_up", sa.Integer(), nullable=False),
        sa.Column("pruned_s", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_streams_gateway", "streams", ["gateway"])
    op.create_index("ix_streams_group_id", "streams", ["group_id"])
    op.bulk_insert(identity, [{"id": secrets.token_hex(6)}])
