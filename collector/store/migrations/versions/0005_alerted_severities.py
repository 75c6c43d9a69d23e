"""Records the severities of an event's alerts, so that its clear reaches the same destinations."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("events", sa.Column("alerted_severities", sa.Text()))
