"""Divides each group into cohorts: the units of analysis, whose size bounds its memory.

A stream is compared with the peers in its cohort. The median of a hundred random peers is close to the
whole group's, so a larger cohort would cost more and find no more.
"""

import hashlib
from collections import defaultdict
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, func, select

from collector.parameters import ANALYSIS
from collector.store.schema import commands, gateways, group_mode_names, streams

# Fibonacci hashing spreads ids evenly, even if a group has only every second or tenth one.
_HASH_MULTIPLIER, _HASH_BITS = 2_654_435_769, 32


class CohortKey(NamedTuple):
    group_id: str
    number: int
    """From 0. The modes of a whole group are those found in its cohort 0."""


class Cohort(NamedTuple):
    key: CohortKey
    stream_ids: list[int]
    structure: str
    """A hash of its members, their retirement and the group's mode names, which must show at once."""
    version: str
    """A hash that changes when any of its gateways reports or answers a command."""


def plan_cohorts(connection: Connection) -> list[Cohort]:
    """Return the cohorts of all groups, sorted by key. A new stream changes one, unless it doubles them."""
    answers = select(commands.c.gateway, func.max(commands.c.answered_s)).group_by(commands.c.gateway)
    answered_s = dict(connection.execute(answers).all())
    names = group_mode_names.c
    namings = select(names.group_id, func.max(names.named_s)).group_by(names.group_id)
    named_s = dict(connection.execute(namings).all())
    retirement = func.coalesce(gateways.c.retired_s, streams.c.retired_s)
    query = (
        select(streams.c.group_id, streams.c.id, gateways.c.name, retirement, gateways.c.month_bytes)
        .join(gateways, gateways.c.name == streams.c.gateway)
        .order_by(streams.c.id)
    )
    groups = defaultdict(list)
    for group_id, stream_id, name, retired_s, month_bytes in connection.execute(query).all():
        groups[group_id].append((stream_id, retired_s, (month_bytes, answered_s.get(name))))
    cohorts = []
    for group_id, members in groups.items():
        bit_count = ((len(members) - 1) // ANALYSIS.max_cohort_streams).bit_length()
        parts = defaultdict(list)
        for member in members:
            parts[member[0] * _HASH_MULTIPLIER % 2**_HASH_BITS >> (_HASH_BITS - bit_count)].append(member)
        for number, part in enumerate(parts[prefix] for prefix in sorted(parts)):
            stream_ids, retirements, versions = map(list, zip(*part, strict=True))
            structure = compute_hash(stream_ids, retirements, 0 if number else named_s.get(group_id))
            cohorts.append(Cohort(CohortKey(group_id, number), stream_ids, structure, compute_hash(versions)))
    return sorted(cohorts)


def compute_hash(*values: object) -> str:
    return hashlib.blake2b(msgspec.msgpack.encode(values), digest_size=12).hexdigest()
