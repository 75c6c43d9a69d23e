"""Adds the broker's status, alert failures and withdrawals, acceptances and group mode names.

It also stops SQLite from reusing the id of a deleted stream.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("alerts", sa.Column("error", sa.Text()))
    op.add_column("events", sa.Column("accepted_s", sa.Double()))
    op.create_index("ix_events_accepted_s", "events", ["accepted_s"])
    broker_status = op.create_table(
        "broker_status",
        sa.Column("lost_s", sa.Double()),
        sa.Column("restored_s", sa.Double()),
        sa.Column("is_outage_alerted", sa.Boolean(), nullable=False),
    )
    op.bulk_insert(broker_status, [{"is_outage_alerted": False}])
    op.create_table(
        "withdrawn_alerts",
        sa.Column("id", _KEY, primary_key=True),
        sa.Column("gateway", sa.Text(), nullable=False),
        sa.Column("device", sa.Text()),
        sa.Column("event", sa.LargeBinary()),
        sa.Column("reason", sa.Text(), nullable=False),
    )
    op.create_table(
        "group_mode_names",
        sa.Column("group_id", sa.Text(), primary_key=True),
        sa.Column("mode_id", sa.BigInteger(), primary_key=True),
        sa.Column("named_s", sa.Double(), nullable=False),
        sa.Column("mode", sa.LargeBinary(), nullable=False),
    )
    if op.get_bind().dialect.name == "sqlite":
        with op.batch_alter_table("streams", recreate="always", table_kwargs={"sqlite_autoincrement": True}):
            pass
