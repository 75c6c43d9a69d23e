"""Stores the results of the analysis, and each stream's signature apart from its group."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "analyses",
        sa.Column("range_key", sa.Text(), primary_key=True),
        sa.Column("group_id", sa.Text(), primary_key=True),
        sa.Column("cohort", sa.Integer(), primary_key=True),
        sa.Column("structure", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("analyzed_s", sa.Double(), nullable=False),
        sa.Column("cost_s", sa.Double(), nullable=False),
        sa.Column("result", sa.LargeBinary(), nullable=False),
    )
    op.add_column("streams", sa.Column("signature", sa.Text(), nullable=False, server_default=""))
    op.execute("UPDATE streams SET signature = group_id")
    op.create_index("ix_streams_signature", "streams", ["signature"])
    op.add_column(
        "streams", sa.Column("is_learning", sa.Boolean(), nullable=False, server_default=sa.false())
    )
