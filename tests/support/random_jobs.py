"""Seeded random tables and rules, small enough to train or to search by brute force."""

from constraints.vocabulary import SEQUENCE_TYPES, SHARDING_TYPES
from planner import Rule, Table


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
