"""Seeded random tables and rules, small enough to train or to search by brute force."""

from constraints.vocabulary import SEQUENCE_TYPES, SHARDING_TYPES
from planner import Rule, Table, load_profile
from planner.problem.skew import Skew
from planner.problem.wrapper import Wrapper
from support.jobs import GIB, gpu, problem_for

KERNEL_RULES = [
    ["fused", "dense"],
    ["fused", "dense"],
    ["fused", "fused_uvm"],
    ["fused_uvm_caching"],
]
OFFLOADING_RULES = [["fused_uvm_caching"]] * 5 + [
    ["fused", "fused_uvm_caching"],
    ["fused", "dense", "fused_uvm"],
]
BONDS = ["ranks", "together", "apart", "tower", "use"]
SPREADS = [(), ((0.1, 0.8),), ((0.02, 1.0),), ((0.8, 0.1),), ((0.4, 0.1), (0.45, 0.9))]
CURVES = [(), ((0.002, 0.1), (1.0, 0.0)), ((0.2, 0.9), (0.35, 0.0)), ((0.002, 0.0),)]


def random_tables(random, modules, most_tables, dims=(8, 16, 24)):
    tables = []
    for module in modules:
        flavour = random.choice(["plain", "plain", "mean", "mean", "weighted", "sequence"])
        common_dim = random.choice(dims)
        for index in range(random.randint(1, most_tables)):
            features = [f"{module}{index}"]
            if random.random() < 0.25:
                features.append(random.choice([f"{module}{index}b", f"{module}_shared"]))
            tables.append(
                Table(
                    f"t{index}",
                    random.choice([1, 2, 5, 23, 64, 101, 300]),
                    common_dim if flavour == "sequence" else random.choice(dims),
                    pooling_factors=[random.choice([0.5, 1, 3, 20]) for _ in features],
                    feature_names=features,
                    dtype=random.choice(["fp32"] * 5 + ["fp16"]),
                    pooling=random.choice(["sum", "mean"]) if flavour == "mean" else "sum",
                    is_weighted=flavour == "weighted",
                    sequence=flavour == "sequence",
                    module=module,
                )
            )
    return tables


def random_rules(random, tables, kernels=None):
    rules = {}
    narrow_outputs = random.random() < 0.15
    for table in tables:
        types = SEQUENCE_TYPES if table.sequence else SHARDING_TYPES
        rules[f"{table.module}.{table.name}"] = Rule(
            sharding_types=random.sample(types, random.choice([1, 2, 2, 3, len(types)])),
            compute_kernels=random.choice(kernels) if kernels else None,
            min_partition=random.choice([4, 8, 8, 12]),
            stochastic_rounding=random.choice([None] * 5 + [False]),
            output_dtype="fp16" if narrow_outputs and random.random() < 0.9 else None,
        )
    return rules


def random_problem(random, theme, objective, cost_model):
    """With memory to spare. Rules name their types, and so open the opt-in choices.

    mixed: plain tables in several collections.
    awkward: means, sequences, 16-bit outputs, and fewer rows than ranks.
    bonded: pins, groups, towers and `use`.
    offloaded: caches of unlike widths.
    skewed: hot rows, and caches of several sizes.
    """
    on_cpu = random.random() < {"awkward": 0.45, "offloaded": 0, "skewed": 0.15}.get(theme, 0.3)
    world, local = random.choice([(2, 2), (2, 1), (3, 3), (4, 2), (4, 2), (4, 2)])
    world, local = (1, 1) if random.random() < 0.03 else (world, local)
    # The default model's shards must be large to matter beside the fixed costs of types.
    is_tiny = cost_model == "torchrec" and random.random() < 0.3
    batch = 2 if is_tiny else random.choice([1024, 8192] if on_cpu else [16384, 65536])
    rows, columns = (1, 1) if is_tiny else (random.choice([100, 10_000]), random.choice([1, 4, 8]))
    drawn = _awkward_tables(random, on_cpu) if theme == "awkward" else _plain_tables(random, theme)
    bonds = random.sample(BONDS, random.choice([1, 2, 2])) if theme == "bonded" else []
    tables, rules = [], {}
    for table, rule in drawn:
        size = {
            "num_embeddings": table.num_embeddings * (rows if table.num_embeddings > 5 else 1),
            "embedding_dim": table.embedding_dim * columns,
        }
        tables.append(table.model_copy(update=size))
        # torchrec's formulas try narrow columns only if asked, or as a last resort.
        is_free = cost_model == "auto" and size["embedding_dim"] <= 16 and random.random() < 0.3
        rule["min_partition"] = None if is_free else rule["min_partition"] * columns
        rule |= {"compute_kernels": ["fused", "dense"]} if on_cpu else {}
        rule |= {name: one for name, one in _random_bonds(random, world).items() if name in bonds}
        rules[f"{table.module}.{table.name}"] = Rule(**rule)
    host = (load_profile("cpu") if on_cpu else gpu(1024)).replace(host_memory=4096 * GIB)
    hosts = [host] * (world // local)
    if len(hosts) > 1 and random.random() < 0.4:
        slow = host.replace(memory_bandwidth=host.memory_bandwidth / random.choice([2, 20]))
        hosts[random.randrange(len(hosts))] = slow
    uses = [{"mix_types": False}] * 3 + [["table_*", "*_wise:fused"]]
    use = random.choice(uses) if "use" in bonds else None
    model = {"objective": objective, "cost_model": cost_model}
    problem = problem_for(tables, hosts, world, local, "adagrad", rules, batch, use, **model)
    changes = [{} for _ in tables]
    if "tower" in bonds:
        changes[:2] = [{"wrapper": Wrapper(kind="tower", host_group="tower")}] * 2
    if theme == "skewed":
        changes = [
            {"skew": Skew(ids_below=random.choice(SPREADS), miss_rates=random.choice(CURVES))}
            for _ in tables
        ]
    entries = (e.model_copy(update=new) for e, new in zip(problem.entries, changes, strict=True))
    return problem.model_copy(update={"entries": tuple(entries)})


def _plain_tables(random, theme):
    kernels = {"offloaded": OFFLOADING_RULES, "skewed": KERNEL_RULES + OFFLOADING_RULES}
    types = SHARDING_TYPES
    if theme == "offloaded":
        # Caches pad each other only within a type.
        types = random.sample(["table_wise", "row_wise", "column_wise", "table_row_wise"], 2)
    for index in range(random.randint(2 if theme == "skewed" else 3, 4)):
        table = Table(
            f"t{index}",
            random.choice([24, 64, 300] if theme == "offloaded" else [4, 24, 64, 300]),
            8 << index % 2 if theme == "offloaded" else random.choice([8, 16]),
            pooling_factors=random.choice([1, 3, 20, 60]),
            module=random.choice("aab" if theme == "mixed" else "aaaaaab"),
        )
        rule = {
            "sharding_types": random.sample(types, min(len(types), random.randint(2, 4))),
            "compute_kernels": random.choice(kernels.get(theme, KERNEL_RULES[:3])),
            "min_partition": 8,
        }
        yield table, rule


def _awkward_tables(random, on_cpu):
    tables = random_tables(random, *random.choice([("m", 4), ("m", 4), ("mn", 2)]), dims=(8, 16))
    rules = random_rules(random, tables, KERNEL_RULES).values()
    twist = random.choice([None, "16 bits", *["few rows" if on_cpu else None] * 2])
    for table, rule in zip(tables, rules, strict=True):
        fields = ("sharding_types", "compute_kernels", "min_partition", "stochastic_rounding")
        rule = {name: getattr(rule, name) for name in (*fields, "output_dtype")}
        if twist == "16 bits":
            rule["output_dtype"] = "fp16"
        if twist == "few rows":
            table = table.model_copy(update={"num_embeddings": random.choice([1, 2, 64])})
            rule["sharding_types"] = ["row_wise", "table_wise" if table.sequence else "grid_shard"]
        yield table, rule


def _random_bonds(random, world):
    is_pinned = random.random() < 0.6
    return {
        "ranks": random.sample(range(world), random.randint(1, world)) if is_pinned else None,
        "together": random.choice([None, None, "a", "a", "b"]),
        "apart": random.choice([None, None, "x", "x", ["x", "y"], "y"]),
    }
