format_version: 1
x-wide: &wide {embedding_dim: 128, dtype: fp16}
x-split: &split [row_wise, column_wise]
tables:
  - {name: user, num_embeddings: 40M, <<: *wide}
  - {name: 007, num_embeddings: 8000000, pooling_factors: [1, 10], <<: *wide}
  - {name: NA, num_embeddings: 200, embedding_dim: 16}
hardware:
  - profile-v1.yaml
  - {extends: l4, name: roomy, host_memory: 2TiB}
world_size: 4
local_world_size: 2
batch_size: 1024
optimizer: rowwise_adagrad
reserve: 20%
use: [*split, "table_*", data_parallel]
rules:
  "*": "*:fused|dense"
  user: {sharding_types: *split, min_partition: 64}
  007: {together: 1e5, ranks: [0, 1]}
policy: simple
slowdown: 5%
options:
  time_limit: 60
  effort: 0.1
  solver: {symmetry_level: 0}
