"""Adds remote settings, inventories, the retirement and former names of streams, and acknowledgements."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("gateways", sa.Column("run", sa.Text()))
    op.add_column("gateways", sa.Column("inventory", sa.JSON()))
    op.add_column("gateways", sa.Column("inventory_s", sa.Double()))
    op.add_column("streams", sa.Column("retired_s", sa.Double()))
    op.add_column("events", sa.Column("acknowledgements", sa.JSON()))
    op.create_table(
        "settings",
        sa.Column("gateway", sa.Text(), primary_key=True),
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("settings", sa.JSON(), nullable=False),
        sa.Column("updated_s", sa.Double(), nullable=False),
        sa.Column("group_name", sa.Text()),
    )
    op.create_table(
        "settings_deliveries",
        sa.Column("stream_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("command_id", sa.Text(), nullable=False),
        sa.Column("run", sa.Text()),
        sa.Column("settings", sa.JSON()),
        sa.Column("home_group_id", sa.Text(), nullable=False),
        sa.Column("assigned_group_id", sa.Text()),
        sa.Column("issued_s", sa.Double(), nullable=False),
        sa.Column("answered_s", sa.Double()),
        sa.Column("refusal", sa.Text()),
    )
    op.create_table(
        "former_names",
        sa.Column("gateway", sa.Text(), nullable=False, index=True),
        sa.Column("device", sa.Text()),
        sa.Column("stream_id", sa.BigInteger(), nullable=False),
        sa.Column("renamed_s", sa.Double(), nullable=False),
    )
