"""Picks small parts of a plan, around its slowest rank, for CP-SAT to solve again."""

from collections import defaultdict
from random import Random

from planner.solver.layout import Layout
from planner.solver.variables import Scope


def around_slowest(layout: Layout, random: Random, size: int) -> Scope:
    """`size` is the rough number of tables to free."""
    space = layout.space
    on_rank: dict[int, list[int]] = defaultdict(list)
    on_host: dict[int, list[int]] = defaultdict(list)
    everywhere = []
    for table, (candidate, starts) in sorted(layout.choices.items()):
        if candidate.span == 1:
            for start in dict.fromkeys(starts):
                on_rank[start].append(table)
        elif candidate.span == space.world:
            everywhere.append(table)
        else:
            for start in dict.fromkeys(starts):
                on_host[start // space.local].append(table)

    by_load = sorted(range(space.world), key=lambda rank: (layout.ms[rank], random.random()))
    slowest = by_load[-1]
    # Squaring favours the idle end, but lets any rank in: a busy one may have free memory.
    partners = [
        by_load[int(random.random() ** 2 * space.world)] for _ in range(random.randint(1, 4))
    ]
    ranks = list(dict.fromkeys([slowest, by_load[0], *partners]))
    reach = random.choice(("ranks", "hosts", "world") if space.hosts > 1 else ("ranks", "world"))
    hosts = [] if reach == "ranks" else list(dict.fromkeys(r // space.local for r in ranks))[:3]

    pools = [on_rank[rank] for rank in ranks] + [on_host[host] for host in hosts]
    pools = [pool for pool in [*pools, everywhere * (reach == "world")] if pool]
    if not pools:
        pools, reach = [everywhere or on_host[slowest // space.local]], "world"
    for pool in pools:
        random.shuffle(pool)
    in_turn = [pool[i] for i in range(size) for pool in pools if i < len(pool)]
    tables = list(dict.fromkeys(in_turn))[:size]

    for table in tables:
        candidate, starts = layout.choices[table]
        if candidate.span == 1:
            ranks += starts
        elif candidate.span < space.world:
            hosts += [start // space.local for start in starts]
    if reach == "hosts":
        ranks += [host * space.local + step for host in hosts[:2] for step in range(space.local)]
    return Scope(tables, sorted(set(ranks)), sorted(set(hosts)), reach == "world")
